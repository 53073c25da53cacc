"""A trained model as one file that runs without this package."""

import io
import json
import logging
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch.export import Dim

from ..errors import InputError, RunFailed
from ..storage import write_atomically
from .trained import Trained

Exported = tuple[bytes, Callable[[torch.Tensor], torch.Tensor]]  # the file, and the model loaded back from it


def as_pt2(program: torch.export.ExportedProgram, names: str) -> Exported:
    torch.export.save(program, buffer := io.BytesIO(), extra_files={"class_names.json": names})
    return buffer.getvalue(), torch.export.load(io.BytesIO(buffer.getvalue())).module()


def as_onnx(program: torch.export.ExportedProgram, names: str) -> Exported:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        import onnxruntime

        converted = torch.onnx.export(
            program, input_names=["pixels"], output_names=["logits"], dynamo=True, verbose=False
        )
    except ImportError as error:
        raise InputError("ONNX needs the `onnx` extra. Run: pip install onnx onnxruntime onnxscript") from error
    assert converted is not None
    proto = converted.model_proto
    proto.metadata_props.add(key="class_names", value=names)
    for value in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        for dimension in value.type.tensor_type.shape.dim:
            if dimension.dim_param:
                dimension.dim_param = "batch"
    session = onnxruntime.InferenceSession(content := proto.SerializeToString(), providers=["CPUExecutionProvider"])
    return content, lambda pixels: torch.from_numpy(session.run(None, {"pixels": pixels.numpy()})[0])


FORMATS = {"onnx": as_onnx, "pt2": as_pt2}


def write_model(trained: Trained, output: Path, format: str | None) -> Path:
    format = format or output.suffix.lower().lstrip(".")
    if format not in FORMATS:
        raise InputError(f"the format is {format!r}; it must be onnx or pt2")
    if output.suffix in {".ckpt", ".json", ".yaml", ".csv", ".onnx", ".pt2"} - {f".{format}"}:
        raise InputError(f"{output} is named like another kind of file. Let it end in .{format}.")
    pixels = torch.rand(37, *trained.image_shape, generator=torch.Generator().manual_seed(0)).mul(255).round()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the exporters warn of their own internals
        try:
            program = torch.export.export(trained.model, (pixels[:2].clone(),), dynamic_shapes=({0: Dim.DYNAMIC},))
            content, exported = FORMATS[format](program, json.dumps(trained.class_names))
        except RuntimeError as error:  # a net of the user's own may branch on its values
            raise RunFailed(f"the net cannot be exported: {str(error).strip().splitlines()[0]}") from error
    for batch in (pixels[:1], pixels):
        if not torch.allclose(exported(batch), trained.model(batch), rtol=1e-3, atol=1e-3):
            raise RunFailed(f"the {format} export gives other logits than the model, so {output} was not written")
    write_atomically(output, content)
    return output
