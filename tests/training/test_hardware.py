import pytest
import torch

from fcnn_lightning import InputError
from fcnn_lightning.training.hardware import choose_hardware, tf32


def pretend(monkeypatch, capability):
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


@pytest.mark.parametrize("users", ["highest", "high", "medium"])
@pytest.mark.parametrize("wanted", [False, True])
def test_tf32_respects_the_users_setting_and_puts_it_back(users, wanted):
    torch.set_float32_matmul_precision(users)
    try:
        with tf32(wanted):
            assert torch.get_float32_matmul_precision() == ("high" if wanted and users == "highest" else users)
        assert torch.get_float32_matmul_precision() == users
    finally:
        torch.set_float32_matmul_precision("highest")
