import onnx
import pytest
import torch

from tests.helpers import load_config_with_anchors
from yolo4 import UserError
from yolo4.inference.backends.factory import build_backend
from yolo4.serialization.bundle import ExportedModel

# For a black image, it returns constant rows, or zeros if min_score is over 0.8. The comparison
# depends on the image, since onnxruntime folds constants before it overrides initializers.
CONSTANT_NMS_MODEL = """
<ir_version: 8, opset_import: ["" : 18]>
constant (float[batch, 3, height, width] images) => (float[1, 2, 6] detections)
<float[1] min_score = {0.25}, float[1] max_iou = {0.6}, float[1] top_score = {0.8},
 float[1, 2, 6] rows = {1, 2, 3, 4, 0.8, 1, 0, 0, 0, 0, 0, 0}>
{
    max_pixel = ReduceMax<keepdims = 0>(images)
    score = Add(top_score, max_pixel)
    is_above_threshold = Greater(score, min_score)
    mask = Cast<to = 1>(is_above_threshold)
    detections = Mul(rows, mask)
}
"""
PIXELS = torch.zeros(1, 64, 64, 3, dtype=torch.uint8)


def build_nms_backend(*overrides):
    contents = {".onnx": onnx.parser.parse_model(CONSTANT_NMS_MODEL).SerializeToString()}
    config = load_config_with_anchors(*overrides)
    return build_backend(ExportedModel("onnx", contents, config, ["a", "b"], [0, 1], has_nms=True))


def test_min_score_overrides_the_embedded_threshold():
    backend = build_nms_backend()
    assert backend.detect(PIXELS, 0.5).keep.tolist() == [[True, False]]
    assert backend.detect(PIXELS, 0.9).keep.tolist() == [[False, False]]


def test_embedded_nms_predicts_one_class_score_for_each_detection():
    predictions = build_nms_backend().predict(torch.zeros(1, 3, 64, 64, dtype=torch.bfloat16))
    assert predictions.boxes.tolist() == [[[1, 2, 3, 4], [0, 0, 0, 0]]]
    torch.testing.assert_close(predictions.scores, torch.tensor([[[0, 0.8], [0, 0]]]))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("nms.kind=diou", "embedded greedy NMS"),
        ("inference.precision=fp16", "the onnxruntime backend does not support"),
    ],
)
def test_unsupported_setting_is_rejected(override, message):
    with pytest.raises(UserError, match=message):
        build_nms_backend(override)
