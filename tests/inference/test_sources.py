import threading
from pathlib import Path

import numpy as np
from PIL import Image

from tests.helpers import write_image, write_text
from yolo4.inference import sources
from yolo4.inference.sources import read_frames


def make_gray_image(level):
    return np.full((8, 8, 3), level, np.uint8)


def test_files_and_arrays_keep_their_order_when_read_ahead(tmp_path):
    for level in range(9):
        Image.fromarray(make_gray_image(level)).save(tmp_path / f"{level}.png")
    frames = read_frames(
        [make_gray_image(50), tmp_path, make_gray_image(60), tmp_path / "3.png"], chunk_size=4
    )
    assert [frame.pixels[0, 0, 0] for frame in frames] == [50, *range(9), 60, 3]


def test_generator_may_overwrite_its_previous_file(tmp_path):
    def generate_paths():
        for level in range(5):
            Image.fromarray(make_gray_image(level)).save(tmp_path / "latest.png")
            yield tmp_path / "latest.png"

    frames = read_frames(generate_paths(), chunk_size=4)
    assert [frame.pixels[0, 0, 0] for frame in frames] == [*range(5)]


def test_images_in_memory_are_read_in_the_callers_thread(monkeypatch):
    threads = set()

    def record_thread(image):
        threads.add(threading.current_thread())
        return np.array(image)

    monkeypatch.setattr(sources, "convert_to_rgb", record_thread)
    assert len([*read_frames([Image.fromarray(make_gray_image(1))] * 8, chunk_size=4)]) == 8
    assert threads == {threading.current_thread()}


def test_glob_is_expanded_and_existing_name_with_brackets_is_literal():
    paths = [write_image(Path(name)) for name in ("a/x[1].jpg", "a/b/x1.png", "a/y.jpg")]
    write_text(Path("a/x.txt"), "")
    assert {frame.path for frame in read_frames("a/**/x*")} == set(paths[:2])
    assert [frame.path for frame in read_frames("a/x[1].jpg")] == paths[:1]
