"""Traces a model with `torch.export`, for any batch size and any multiple of its stride."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.export import Dim, ExportedProgram

from yolo4.config.field_types import MAX_SIDE
from yolo4.errors import UserError, summarize_error
from yolo4.models.detection_model import DeployModel
from yolo4.serialization.bundle import ModelBundle, build_metadata

METADATA_FILE = "yolo4.json"  # among the extra files of a .pt2 archive


def export_program(model: ModelBundle, dtype: torch.dtype = torch.float32) -> ExportedProgram:
    """Return the program of a `DeployModel` that computes in `dtype`."""
    stride = model.config.model.stride
    rows = Dim("rows", min=2, max=MAX_SIDE // stride)
    columns = Dim("columns", min=2, max=MAX_SIDE // stride)
    dynamic_shape = {0: Dim("batch"), 2: stride * rows, 3: stride * columns}
    # The tracer would assume that dimensions with equal example sizes are always equal.
    example_images = torch.zeros(2, 3, 5 * stride, 7 * stride)
    module = DeployModel(model.network, dtype).eval()
    return torch.export.export(module, (example_images,), dynamic_shapes=[dynamic_shape])


def write_pt2(model: ModelBundle, path: Path) -> None:
    """Write the program of `model`, with its metadata."""
    extra_files = {METADATA_FILE: json.dumps(build_metadata(model))}
    # PyTorch's archive writer aborts the process when a write fails, so it only writes to memory.
    buffer = io.BytesIO()
    with report_export_errors():
        program = export_program(model)
        program.example_inputs = None
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it contains local paths
        torch.export.save(program, buffer, extra_files=extra_files)
    path.write_bytes(buffer.getbuffer())


@contextmanager
def report_export_errors() -> Iterator[None]:
    """Raise an error from tracing or conversion as a UserError."""
    try:
        yield
    except (UserError, OSError):
        raise
    except Exception as error:  # the tracer's errors share no base class
        raise UserError(f"PyTorch cannot export this model: {summarize_error(error)}.") from None
