"""Converts a model to ONNX, optionally with INT8 quantization and embedded NMS."""

import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from yolo4.config.schema import NmsConfig
from yolo4.errors import import_optional_dependency
from yolo4.exporters.library_logging import suppress_library_warnings
from yolo4.exporters.options import ExportOptions
from yolo4.exporters.torch_export import export_program, report_export_errors
from yolo4.inference.detector import PREDICTION_SCORE_THRESHOLD
from yolo4.models.detection_model import DetectionModel
from yolo4.serialization.bundle import ModelBundle, build_metadata
from yolo4.serialization.onnx_import import (
    INPUT_NAME,
    UNFUSED_STATE_KEY,
    import_onnxruntime,
    list_initializer_names,
    serialize_unfused_state,
)
from yolo4.structures.head_outputs import Predictions

OPSET_VERSION = 18
# The names of the dynamic axes, by index. "slots" are the head's priors.
INPUT_AXIS_NAMES = {0: "batch", 2: "height", 3: "width"}
OUTPUT_AXIS_NAMES = {0: "batch", 1: "slots"}
# min_score and max_iou have no prefix, since a session overrides them by name.
NMS_GRAPH_TEMPLATE = """
nms (float[batch, slots, 4] boxes, float[batch, slots, classes] scores)
    => (float[batch, most, 6] detections)
<float[1] min_score = {{{score:.9f}}}, float[1] max_iou = {{{iou:.9f}}},
 int64[1] nms_limit = {{{limit}}}, int64[1] nms_last_axis = {{2}}>
{{
    nms_class_scores = Transpose<perm = [0, 2, 1]>(scores)
    nms_selected = NonMaxSuppression(boxes, nms_class_scores, nms_limit, max_iou, min_score)
    nms_shape = Shape(nms_class_scores)
    nms_zeros = ConstantOfShape(nms_shape)
    nms_selected_scores = GatherND(nms_class_scores, nms_selected)
    nms_masked_scores = ScatterND(nms_zeros, nms_selected, nms_selected_scores)
    nms_flat_scores = Flatten<axis = 1>(nms_masked_scores)
    nms_score_count = Shape<start = 1>(nms_flat_scores)
    nms_k = Min(nms_score_count, nms_limit)
    nms_top_scores, nms_top_indices = TopK(nms_flat_scores, nms_k)
    nms_prior_count = Shape<start = 2>(nms_class_scores)
    nms_flat_indices = Unsqueeze(nms_top_indices, nms_last_axis)
    nms_prior_indices = Mod(nms_flat_indices, nms_prior_count)
    nms_class_indices = Div(nms_flat_indices, nms_prior_count)
    nms_boxes = GatherND<batch_dims = 1>(boxes, nms_prior_indices)
    nms_scores = Unsqueeze(nms_top_scores, nms_last_axis)
    nms_labels = Cast<to = 1>(nms_class_indices)
    detections = Concat<axis = 2>(nms_boxes, nms_scores, nms_labels)
}}
"""


def write_onnx(
    model: ModelBundle, path: Path, options: ExportOptions, calibration_batches: list[Tensor]
) -> None:
    """Write `model` with its metadata. `calibration_batches` are used for INT8.

    Raises:
        UserError: If the `onnx` extra is missing, or the model cannot be traced or converted.
    """
    import_onnxruntime()  # first, so that its telemetry is off when another library imports it
    onnx = import_optional_dependency("onnx", "onnx")
    import_optional_dependency("onnxscript", "onnx")
    is_quantized = options.precision == "int8"
    dtype = torch.float16 if options.precision == "fp16" else torch.float32
    with report_export_errors(), suppress_library_warnings():
        program = export_program(model, dtype)
        output_count = len(program.graph_signature.user_outputs)
        proto = torch.onnx.export(  # type: ignore[union-attr]
            program,
            input_names=[INPUT_NAME],
            output_names=Predictions._fields[:output_count],
            opset_version=OPSET_VERSION,
            verbose=False,
        ).model_proto
        _strip_debug_info(proto.graph)
        _name_dynamic_axes(proto.graph)
        if is_quantized:
            proto = _quantize(onnx, proto, calibration_batches, model.network)
        if options.nms:
            _append_nms(onnx, proto.graph, model.config.nms)
        metadata = build_metadata(model)
        if not is_quantized and model.config.model.backbone.kind != "timm":
            metadata[UNFUSED_STATE_KEY] = serialize_unfused_state(model.network)
        onnx.helper.set_model_props(proto, metadata)
        path.write_bytes(proto.SerializeToString())


def _strip_debug_info(graph: Any) -> None:
    """Remove the exporter's annotations, which contain local paths."""
    for element in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        del element.metadata_props[:]
    del graph.value_info[:]


def _name_dynamic_axes(graph: Any) -> None:
    for values, axis_names in ((graph.input, INPUT_AXIS_NAMES), (graph.output, OUTPUT_AXIS_NAMES)):
        for value in values:
            for axis, name in axis_names.items():
                value.type.tensor_type.shape.dim[axis].dim_param = name


def _quantize(
    onnx: Any, proto: Any, calibration_batches: list[Tensor], network: DetectionModel
) -> Any:
    """Return `proto` with INT8 convolutions, except for the head's output layers."""
    quantization = import_onnxruntime("onnxruntime.quantization")
    inputs = ({INPUT_NAME: images.contiguous().numpy()} for images in calibration_batches)
    # Boxes and scores share the output layers, and one 8-bit range is too coarse for both.
    output_weight_names: set[str] = set()
    for layer in network.head.get_output_layers():
        output_weight_names |= list_initializer_names(network, layer)
    excluded_nodes = [
        node.name for node in proto.graph.node if output_weight_names.intersection(node.input)
    ]
    with tempfile.TemporaryDirectory() as directory:
        float_path = Path(directory, "float.onnx")
        quantized_path = Path(directory, "int8.onnx")
        onnx.save(proto, float_path)
        quantization.quantize_static(
            float_path,
            quantized_path,
            SimpleNamespace(get_next=lambda: next(inputs, None)),
            op_types_to_quantize=["Conv"],
            nodes_to_exclude=excluded_nodes,
            per_channel=True,
            reduce_range=True,  # CPUs without VNNI overflow on 8-bit weights
            activation_type=quantization.QuantType.QUInt8,
        )
        return onnx.load(quantized_path)


def _append_nms(onnx: Any, graph: Any, config: NmsConfig) -> None:
    score = PREDICTION_SCORE_THRESHOLD if config.score == "auto" else config.score
    text = NMS_GRAPH_TEMPLATE.format(score=score, iou=config.iou, limit=config.max_detections)
    nms_graph = onnx.parser.parse_graph(text)
    graph.node.extend(nms_graph.node)
    graph.initializer.extend(nms_graph.initializer)
    del graph.output[:]
    graph.output.extend(nms_graph.output)
