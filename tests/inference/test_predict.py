import json
import os
import signal
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou

import yolo4
from tests.helpers import (
    build_random_model,
    run_command,
    run_with_file_size_limit,
    write_corrupt_video,
    write_image,
    write_text,
    write_video,
)
from yolo4.data.images import read_image
from yolo4.data.load import load_dataset
from yolo4.inference.video import VideoWriter, read_frame_rate, read_video
from yolo4.serialization.safetensors_io import save_weights
from yolo4.structures.detections import Detections


def save_model(classes=("cat", "dog")):
    """Return the path of a model with exactly one detection for each image."""
    overrides = ["data.size=64", "model.width=0.25", "nms.score=0", "nms.max_detections=1"]
    overrides.append("data.resize=stretch")  # a box entirely in letterbox padding is dropped
    path = Path("model.safetensors")
    save_weights(build_random_model(*overrides, classes=classes), path)
    return path


def read_column(key):
    return [row.get(key) for row in json.loads(Path("out/detections.json").read_text())]


def write_tiff(path, page_count):
    first, *others = (Image.new("RGB", (64, 48 + index)) for index in range(page_count))
    first.save(path, save_all=True, append_images=others)
    return path


def test_corrupt_files_and_frames_are_reported_and_other_results_are_kept():
    paths = [write_image(Path(f"in/{name}")) for name in ("a.jpg", "b.jpg", "c.png", "d.jpg")]
    for path in paths[1:3]:
        path.write_bytes(path.read_bytes()[:1500])
    write_corrupt_video(Path("in/e.avi"), 6, [2])
    for name in ("0.jpg", "f.mp4", "g.heic", "h.heic"):
        write_text(Path("in", name), "text")
    result = run_command("predict", save_model(), "in", "--out", "out")
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert read_column("file_name") == ["a.jpg", "d.jpg", *["e.avi"] * 5]
    assert read_column("frame") == [None, None, 0, 1, 3, 4, 5]
    assert len(list(read_video(Path("out/e.avi.mp4")))) == 5
    _, _, causes = result.stderr.partition("incomplete:\n")
    error_lines = causes.splitlines()
    assert [line.split(":")[0].strip() for line in error_lines] == [
        f"in/{name}" for name in ("0.jpg", "b.jpg", "c.png", "e.avi", "f.mp4")
    ]
    assert "skipped in/g.heic and 1 more" in result.stderr


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_leaves_valid_json_and_a_playable_video(signal_number, monkeypatch):
    draw = Detections.draw

    def draw_and_signal(detections, pixels):
        if detections.frame == 4:
            signal.raise_signal(signal_number)
        return draw(detections, pixels)

    monkeypatch.setattr(Detections, "draw", draw_and_signal)
    with pytest.raises(yolo4.UserError, match="Interrupted"):
        yolo4.predict(save_model(), write_video(Path("clip.mp4"), 40), out="out")
    assert read_column("frame") == list(range(5))
    assert len(list(read_video(Path("out/clip.mp4")))) == 5


@pytest.mark.slow
@pytest.mark.parametrize(("option", "byte_count"), [("--no-draw", 1000), ("--draw", 8000)])
def test_failed_write_is_an_error_and_leaves_valid_json(option, byte_count):
    arguments = (save_model(), write_video(Path("clip.mp4"), 40), option, "--out", "out")
    result = run_with_file_size_limit(byte_count, "predict", *arguments)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    frame_indices = read_column("frame")
    assert frame_indices == list(range(len(frame_indices))) != []


def test_second_predict_cannot_write_to_the_same_directory(monkeypatch):
    model_path = save_model()
    image_path = write_image(Path("a.jpg"))
    messages = []

    def start_second_predict(*_arguments):
        with pytest.raises(yolo4.UserError) as error:
            yolo4.predict(model_path, image_path, out="out")
        messages.append(str(error.value))

    # This runs before detections.json exists, so only the lock can stop the second call.
    monkeypatch.setattr("yolo4.inference.result_writer.write_names_file", start_second_predict)
    yolo4.predict(model_path, image_path, out="out", labels=True)
    assert "being written by another yolo4" in messages[0]
    assert read_column("file_name") == ["a.jpg"]


def test_every_page_of_a_tiff_is_predicted():
    yolo4.predict(save_model(), write_tiff(Path("scan.tif"), 3), out="out", labels=True)
    assert read_column("frame") == [0, 1, 2]
    for directory in ("out/scan.tif.pages", "out/images"):
        heights = [len(np.array(Image.open(path))) for path in sorted(Path(directory).iterdir())]
        assert heights == [48, 49, 50]
    assert Path("out/labels/scan_000002.txt").is_file()


@pytest.mark.parametrize("kept_fraction", [0.5, 0.9])
def test_truncated_tiff_keeps_its_first_pages(kept_fraction):
    path = write_tiff(Path("scan.tif"), 3)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept_fraction)])
    page_count = int(3 * kept_fraction)
    with pytest.raises(yolo4.UserError, match=f"scan.tif: page {page_count} cannot be decoded"):
        yolo4.predict(save_model(), path, out="out")
    assert read_column("frame") == list(range(page_count))


def test_sources_with_one_output_name_are_rejected():
    videos = [write_video(Path(name), 1) for name in ("a.mov", "a.mov.mp4")]
    with pytest.raises(yolo4.UserError, match="share an output file"):
        yolo4.predict(save_model(), videos)
    with pytest.raises(yolo4.UserError, match="share a label file"):
        yolo4.predict(save_model(), [videos[0], write_image(Path("a_000000.jpg"))], labels=True)
    assert not Path("runs").exists()


def test_class_name_with_line_breaks_takes_one_line():
    image_path = write_image(Path("a.jpg"))
    yolo4.predict(save_model(("red\nfox", "a\u2028b")), image_path, out="out", labels=True)
    assert Path("out/classes.txt").read_text() == "red fox\na b\n"
    with pytest.raises(yolo4.UserError, match="cannot be written on one line"):
        yolo4.predict(save_model(("red\nfox", "red fox")), image_path, labels=True)


@pytest.mark.slow
def test_symbolic_link_and_a_non_utf8_name_get_their_own_rows():
    write_image(Path("in", os.fsdecode(b"\xff.jpg")))
    write_image(Path("in/a.jpg"))
    Path("in/b.jpg").symlink_to("a.jpg")
    assert run_command("predict", save_model(), "in", "--out", "out").returncode == 0
    assert read_column("file_name") == ["a.jpg", "b.jpg", "\\udcff.jpg"]


def test_images_with_the_same_name_get_separate_outputs():
    for directory in ("a", "b"):
        write_image(Path("in", directory, "x.jpg"))
    yolo4.predict(save_model(), "in", out="out")
    assert read_column("file_name") == ["a/x.jpg", "b/x.jpg"]
    assert read_image(Path("out/b/x.jpg")).shape == (48, 64, 3)


@pytest.mark.parametrize("source", ["", "x.jpg"])
def test_drawn_images_never_overwrite_their_sources(source, tmp_path):
    original_content = write_image(tmp_path / "x.jpg").read_bytes()
    with pytest.raises(yolo4.UserError, match="--out"):
        yolo4.predict(save_model(), tmp_path / source, out=tmp_path)
    assert (tmp_path / "x.jpg").read_bytes() == original_content


def test_labels_are_written_without_drawn_images():
    directory = yolo4.predict(save_model(), write_image(Path("x.jpg")), draw=False, labels=True)
    file_names = {path.name for path in directory.rglob("*.*")}
    assert file_names == {"detections.json", "classes.txt", "x.txt"}


def test_images_with_the_same_label_file_are_rejected():
    paths = [write_image(Path(name)) for name in ("x.jpg", "x.png")]
    with pytest.raises(yolo4.UserError, match="share a label file"):
        yolo4.predict(save_model(), paths, labels=True)


def test_video_gives_a_drawn_video_detections_by_frame_and_a_dataset(trained_run, capfd):
    split = load_dataset(trained_run.folder / "data").get_split("val")
    with closing(VideoWriter(Path("clip.mp4"), 12)) as writer:
        for image in split.images[:10]:
            writer.write(read_image(image.path))
    capfd.readouterr()
    yolo4.predict(trained_run, "clip.mp4", out="out", labels=True)
    captured = capfd.readouterr()
    assert "in 10 frames" in captured.out
    assert not captured.err
    assert [frame.shape for frame in read_video(Path("out/clip.mp4"))] == [(256, 256, 3)] * 10
    assert read_frame_rate(Path("out/clip.mp4")) == 12
    labeled_split = load_dataset("out").get_split("train")
    assert read_column("frame") == labeled_split.image_indices.tolist()
    top_left_corners = np.array(read_column("bbox"))[:, :2]
    np.testing.assert_allclose(top_left_corners, labeled_split.boxes[:, :2], atol=0.01)
    for index in range(10):
        expected = torch.tensor(split.boxes[split.image_indices == index])
        actual = torch.tensor(labeled_split.boxes[labeled_split.image_indices == index])
        assert box_iou(expected, actual).amax(1).mean() > 0.7


@pytest.mark.slow
def test_unreadable_video_is_reported_before_any_output_exists():
    path = write_video(Path("clip.mp4"), 40)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    result = run_command("predict", save_model(), path, "--out", "out")
    assert result.stderr == "error: clip.mp4: not a readable video.\n"
    assert not Path("out").exists()
