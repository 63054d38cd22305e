import copy
import itertools
import multiprocessing
import pickle
import weakref
from concurrent.futures import ProcessPoolExecutor

import cv2
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torchvision.ops import box_iou

import yolo4
from tests.helpers import build_model_from_cfg
from yolo4.data.images import read_image
from yolo4.data.load import load_dataset
from yolo4.serialization.safetensors_io import save_weights

# The second layer is wide enough for Winograd's algorithm.
SMALL_CFG = (
    "[net]\nwidth=64\nheight=64\nchannels=3\n"
    "[convolutional]\nbatch_normalize=1\nfilters=64\nsize=3\nstride=2\npad=1\nactivation=leaky\n"
    "[convolutional]\nbatch_normalize=1\nfilters=64\nsize=3\npad=1\nactivation=leaky\n"
    "[convolutional]\nfilters=7\nactivation=linear\n"
    "[yolo]\nmask=0\nanchors=10,14\nclasses=2\nnum=1\n"
)
NOISE_IMAGE = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def val_split(trained_run):
    return load_dataset(trained_run.folder / "data").get_split("val")


@pytest.fixture(scope="module")
def detector(trained_run):
    return yolo4.load(trained_run)


@pytest.fixture(scope="module", params=["safetensors", "onnx", "onnx with nms"])
def model_path(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    path = directory / "model.safetensors"
    save_weights(build_model_from_cfg(SMALL_CFG, directory / "model.cfg"), path)
    if request.param == "safetensors":
        return path
    return yolo4.export(path, "onnx", directory, nms=request.param == "onnx with nms")


@pytest.fixture(scope="module")
def spawned_executor():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        yield executor


@pytest.mark.parametrize(
    ("left_padding", "top_padding", "overrides"),
    [
        (0, 0, []),
        (90, 0, ["data.size=224"]),
        (0, 150, ["data.size=192x256"]),
        (60, 0, ["data.size=192x160", "data.resize=stretch"]),
        (0, 0, ["nms.kind=diou", "inference.precision=bf16"]),
    ],
)
def test_boxes_are_in_original_image_pixels(
    trained_run, val_split, left_padding, top_padding, overrides
):
    detector = yolo4.load(trained_run, overrides=overrides)
    best_ious = []
    for index in range(10):
        image = cv2.resize(read_image(val_split.images[index].path), None, fx=3, fy=3)
        pad_widths = [(3 * top_padding, 0), (3 * left_padding, 0), (0, 0)]
        (detections,) = detector.predict(np.pad(image, pad_widths, constant_values=40))
        object_mask = val_split.image_indices == index
        target_boxes = 3 * (val_split.boxes[object_mask] + np.tile([left_padding, top_padding], 2))
        ious = box_iou(torch.tensor(target_boxes), torch.tensor(detections.boxes)).numpy()
        is_same_class = val_split.labels[object_mask, None] == detections.labels
        best_ious += (ious * is_same_class).max(1).tolist()
    assert np.mean(best_ious) > 0.85


def test_result_is_independent_of_its_batch(detector, val_split):
    paths = [image.path for image in val_split.images[:3]]
    images = [read_image(paths[0]), read_image(paths[1])[:100], paths[2], str(paths[0])]
    results = detector.predict(images)
    for image, detections in zip(images, results, strict=True):
        np.testing.assert_allclose(detector.predict(image)[0].boxes, detections.boxes, atol=1e-2)
    np.testing.assert_allclose(results[0].boxes, results[3].boxes, atol=1e-2)
    assert [detections.path for detections in results] == [None, None, paths[2], paths[0]]


def test_every_image_type_gives_the_same_boxes(detector, val_split):
    path = val_split.images[0].path
    array = read_image(path)
    rotated_image = Image.open(path).transpose(Image.Transpose.ROTATE_90)
    rotated_image.getexif()[ExifTags.Base.Orientation] = 6
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    images = [path, array, Image.open(path).convert("RGBA"), rotated_image, tensor, tensor / 255]
    batches = [np.stack([array, array]), tensor.expand(2, -1, -1, -1)]
    expected, *others = detector.predict([*images, *batches])
    assert len(others) == 9
    assert len(expected) > 0
    for actual in others:
        np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.05)


@pytest.mark.parametrize("image", [np.zeros((8, 8, 3)), torch.full((3, 8, 8), 255.0), 7])
def test_unsupported_image_is_rejected(detector, image):
    with pytest.raises(yolo4.UserError, match=r"uint8 RGB.*in 0\.\.1"):
        detector.predict(image)


def test_stream_holds_only_the_current_batch(trained_run):
    live_frames = weakref.WeakValueDictionary()

    def generate_frames():
        for index in itertools.count():
            frame = np.zeros((64, 64, 3), np.uint8)
            live_frames[index] = frame
            yield frame

    detector = yolo4.load(trained_run, overrides=["data.size=64"])
    for _ in itertools.islice(detector.stream(generate_frames()), 100):
        assert len(live_frames) <= 10


def test_detector_can_be_copied_before_and_after_predicting(model_path):
    detector = yolo4.load(model_path, overrides=["device=cpu", "nms.score=0.001"])
    copies = [copy.deepcopy(detector), pickle.loads(pickle.dumps(detector))]
    (expected,) = detector.predict(NOISE_IMAGE)
    copies += [copy.deepcopy(detector), pickle.loads(pickle.dumps(detector))]
    assert len(expected) > 0
    for duplicate in copies:
        np.testing.assert_array_equal(duplicate.predict(NOISE_IMAGE)[0].boxes, expected.boxes)


@pytest.mark.slow
def test_detector_can_be_sent_to_a_spawned_process(model_path, spawned_executor):
    detector = yolo4.load(model_path, overrides=["device=cpu", "nms.score=0.001"])
    results = spawned_executor.submit(detector.predict, NOISE_IMAGE).result()
    (expected,) = detector.predict(NOISE_IMAGE)
    results += spawned_executor.submit(detector.predict, NOISE_IMAGE).result()
    assert len(expected) > 0
    for actual in results:
        np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-6)


def test_multiprocessing_does_not_move_weights_to_shared_memory(detector, spawned_executor):
    spawned_executor.submit(detector.predict, NOISE_IMAGE).result()
    assert not any(tensor.is_shared() for tensor in detector._model.network.parameters())
