import functools
import http.server
import pickle
import sys
import threading
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

import yolo4
from tests.helpers import evaluate_with_pycocotools, write_text
from yolo4.data import downloads
from yolo4.data.coco_json import write_json
from yolo4.data.images import read_image
from yolo4.data.load import load_dataset
from yolo4.inference.result_formats import convert_to_coco
from yolo4.models.detection_model import DeployModel
from yolo4.serialization import pretrained
from yolo4.serialization.load import load_torch_model

REFERENCE_DIRECTORY = Path(sys.prefix, "yolox_reference")  # .ci/run installs it
LARGE_SIZES = [pytest.param(size, marks=pytest.mark.slow) for size in ("s", "m", "l", "x")]


@pytest.fixture
def build_reference(monkeypatch):
    monkeypatch.syspath_prepend(REFERENCE_DIRECTORY)
    config_type = pytest.importorskip("yolox.config").YoloxConfig

    def build_reference(size):
        """Return pixeltable-yolox's model with random weights, and BN fitted to random pixels."""
        torch.manual_seed(0)
        model = config_type.get_named_config(f"yolox_{size}").get_model().eval()
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
                module.weight.data.uniform_(0.1, 0.3)
                module.bias.data.uniform_(0, 0.5)
                module.train()
        with torch.no_grad():
            model(255 * torch.rand(2, 3, 96, 128))
        return model.eval()

    return build_reference


@pytest.fixture
def nano_path(reference_data):
    return reference_data / "yolox/yolox_nano.pth"


@pytest.mark.parametrize("size", ["nano", "tiny", *LARGE_SIZES])
@torch.no_grad()
def test_outputs_match_reference_implementation(build_reference, size):
    reference, images = build_reference(size), torch.rand(2, 3, 96, 128)
    torch.save({"model": reference.state_dict()}, "model.pth")
    boxes, scores = DeployModel(load_torch_model("model.pth").network)(images)
    centers, sizes, objectness, classes = reference(255 * images.flip(1)).split([2, 2, 1, 80], -1)
    expected_boxes = torch.cat([centers - sizes / 2, centers + sizes / 2], -1)
    torch.testing.assert_close(boxes / 128, expected_boxes / 128, atol=1e-4, rtol=0)
    torch.testing.assert_close(scores, objectness * classes, atol=0, rtol=1e-4)


@pytest.mark.slow
def test_nano_has_published_ap_with_its_own_preprocessing(nano_path, reference_data):
    """YOLOX pads each image to a square at the bottom and right, and truncates its size."""
    detector = yolo4.load(nano_path, overrides=["nms.score=0.001", "nms.iou=0.65"])
    rows = []
    for image in load_dataset(reference_data / "data/coco").get_split("val").images:
        scale = 416 / max(image.width, image.height)
        width, height = int(image.width * scale), int(image.height * scale)
        padded = np.full((416, 416, 3), 114, np.uint8)
        padded[:height, :width] = cv2.resize(read_image(image.path), (width, height))
        (detections,) = detector.predict(padded)
        detections.boxes[:] = (detections.boxes / scale).clip(0, (image.width, image.height) * 2)
        rows += convert_to_coco(detections, image.id, image.file_name, detector.category_ids)
    write_json(Path("detections.json"), rows)
    labels_path = reference_data / "data/coco/annotations/instances_val2017.json"
    ap = evaluate_with_pycocotools(labels_path, "detections.json").stats[0]
    assert ap == pytest.approx(0.2908, abs=0.001)


def test_loaded_weights_do_not_depend_on_filter_scales(nano_path):
    state = torch.load(nano_path, weights_only=True)["model"]
    generator = torch.Generator().manual_seed(0)
    for key in [key for key in state if key.endswith("bn.running_var")]:
        prefix, variance = key.removesuffix("bn.running_var"), state[key].double()
        scales = (2 * torch.randn(len(variance), generator=generator)).exp().double()
        state[f"{prefix}conv.weight"] *= scales.view(-1, 1, 1, 1)
        state[f"{prefix}bn.running_mean"] *= scales
        state[key] = (variance * scales**2).float()
        state[f"{prefix}bn.weight"] *= ((state[key] + 1e-3) / (variance + 1e-3)).sqrt() / scales
    torch.save({"model": state}, "rescaled.pth")
    actual, expected = (load_torch_model(path).network for path in ("rescaled.pth", nano_path))
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=1e-5, rtol=1e-4)


def test_finetuning_keeps_box_outputs_and_known_classes(nano_path, synthetic_dataset):
    names = [f"class {index}" for index in range(80)]
    names[7] = "square"
    write_text(Path("model.names"), "\n".join(names))
    overrides = ["data.size=64", "train.epochs=1", "train.lr=1e-12", "device=cpu"]
    run = yolo4.train(
        "yolox-nano", synthetic_dataset, weights=nano_path, names="model.names", overrides=overrides
    )
    source, target = (load_torch_model(p).network.head.levels[0].outputs for p in (nano_path, run))
    torch.testing.assert_close(target.box_logits.weight, source.box_logits.weight)
    expected = torch.zeros_like(target.class_logits.weight)
    expected[1] = source.class_logits.weight[7]
    torch.testing.assert_close(target.class_logits.weight, expected)


class MaliciousPickle:
    def __reduce__(self):
        return Path("executed").touch, ()


@pytest.mark.parametrize(
    ("write_file", "message"),
    [
        (lambda path: torch.save({"model": MaliciousPickle()}, path), "could run code"),
        (lambda path: path.write_bytes(pickle.dumps(MaliciousPickle(), 2)), "could run code"),
        (lambda path: path.write_bytes(b""), "corrupt"),
        (lambda path: torch.save({"fc.weight": torch.zeros(1)}, path), "not a YOLOX checkpoint"),
        (lambda path: torch.save([1], path), "not a YOLOX checkpoint"),
    ],
)
def test_other_pth_files_are_rejected_without_running_code(write_file, message):
    write_file(Path("model.pth"))
    with pytest.raises(yolo4.UserError, match=f"model.pth.*{message}"):
        yolo4.load("model.pth")
    assert not Path("executed").exists()


def test_named_weights_are_downloaded_once_and_failure_names_destination(
    build_reference, cache_directory, monkeypatch
):
    served_directory = Path("served").resolve()
    served_directory.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served_directory)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/yolox_nano.pth"
        write_text(Path("manifests/yolox-nano.yaml"), f"download: [{{url: '{url}'}}]")
        monkeypatch.setattr(downloads, "MANIFEST_DIRECTORY", Path("manifests"))
        cached_path = cache_directory / "weights/yolox_nano.pth"
        with pytest.raises(yolo4.UserError, match=f"Save {url} as {cached_path}"):
            yolo4.load("yolox-nano-coco")
        torch.save(build_reference("nano").state_dict(), served_directory / "yolox_nano.pth")
        assert len(yolo4.load("yolox-nano-coco").classes) == 80
        server.shutdown()
    assert pretrained.fetch_pretrained_weights("yolox-nano-coco") == cached_path
