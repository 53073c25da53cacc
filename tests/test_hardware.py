import pytest
import torch

from fcnn_lightning import InputError
from fcnn_lightning.hardware import choose_hardware, tf32

BACKENDS = (torch.backends.cuda, torch.backends.mkldnn) if hasattr(torch.backends, "fp32_precision") else ()


def pretend(monkeypatch, capability, cpu_bf16=False):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: cpu_bf16, raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: capability is not None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Card")


def test_an_a100_gets_what_it_asks_for(monkeypatch):
    pretend(monkeypatch, (8, 0))
    hardware = choose_hardware("gpu", [1], "bf16-mixed", strict=True)
    assert (str(hardware.device), hardware.precision, hardware.fallback) == ("cuda:1", "bf16-mixed", None)
    with pytest.raises(InputError, match="has 2 GPU"):
        choose_hardware("gpu", 3, None)


@pytest.mark.parametrize(("capability", "device"), [((7, 5), "cuda:0"), (None, "cpu")])
def test_lesser_hardware_falls_back_to_fp32_unless_strict(monkeypatch, capability, device):
    pretend(monkeypatch, capability)
    hardware = choose_hardware("gpu", 1, "bf16-mixed")
    assert (str(hardware.device), hardware.precision) == (device, "32-true")
    assert "Change runtime type" in hardware.fallback
    with pytest.raises(InputError, match="strict"):
        choose_hardware("gpu", 1, "bf16-mixed", strict=True)


@pytest.mark.parametrize(("asked", "used"), [("bf16-mixed", "bf16-mixed"), ("16-mixed", "32-true")])
def test_a_cpu_with_native_bf16_runs_it_as_asked(monkeypatch, asked, used):
    pretend(monkeypatch, None, cpu_bf16=True)
    assert choose_hardware("gpu", 1, asked).precision == used
    assert (choose_hardware("auto", 1, asked).fallback is None) == (asked == used)


@pytest.mark.parametrize(
    ("public", "used"), [({"avx512_bf16": True}, "bf16-mixed"), ({}, "32-true"), (None, "32-true")]
)
def test_a_torch_without_the_private_bf16_check_still_chooses(monkeypatch, public, used):
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported", raising=False)
    monkeypatch.delattr(torch.cpu, "get_capabilities", raising=False)
    if public is not None:
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: public, raising=False)
    assert choose_hardware("cpu", 1, "bf16-mixed").precision == used


def switches():
    try:
        old = torch.get_float32_matmul_precision()
    except RuntimeError:
        old = "unreadable"
    return old, *(getattr(b.matmul, "fp32_precision", None) for b in BACKENDS)


@pytest.mark.parametrize("users", ["none", "highest", "high", "medium", "tf32", "ieee"])
@pytest.mark.parametrize("wanted", [False, True])
def test_tf32_respects_the_users_setting_and_puts_it_back(users, wanted):
    if users in ("highest", "high", "medium"):
        torch.set_float32_matmul_precision(users)
    elif not BACKENDS:
        pytest.skip("this torch has only the old switch")
    else:
        torch.backends.cuda.matmul.fp32_precision = users
    before = switches()
    try:
        with tf32(torch.device("cuda"), wanted):
            on = wanted or users in ("high", "tf32")
            assert switches()[0] == ("medium" if users == "medium" else "high" if on else "highest")
        assert switches() == before
    finally:
        torch.set_float32_matmul_precision("highest")
        for backend in BACKENDS:
            backend.matmul.fp32_precision = "none"
