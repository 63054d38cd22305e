import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

import yolo4
from tests.helpers import train_small_model
from yolo4.config.schema import DataConfig
from yolo4.data import disk_cache
from yolo4.data.image_cache import ImageCache
from yolo4.data.load import load_dataset

pytestmark = pytest.mark.usefixtures("cache_directory")


@pytest.fixture
def data(synthetic_dataset, tmp_path):
    return shutil.copytree(synthetic_dataset, tmp_path / "data")


@pytest.fixture
def decode_calls(monkeypatch):
    """One entry for each image file that is decoded."""
    calls = []
    decode = cv2.imdecode
    monkeypatch.setattr(cv2, "imdecode", lambda *arguments: calls.append(1) or decode(*arguments))
    return calls


def open_cache(data, cache="disk", **settings):
    config = DataConfig(**{"size": 64, "cache": cache} | settings)
    return ImageCache(load_dataset(data).get_split("train"), config, reduced_decoding=True)


def read_all(images):
    return np.stack([images[index] for index in range(len(images.split))])


def test_every_mode_gives_the_same_pixels_before_and_after_pickling(data):
    expected = read_all(open_cache(data, "off"))
    for mode in ("on", "disk"):
        images = open_cache(data, mode)
        message = ForkingPickler.dumps(images)
        assert len(message) < expected.nbytes / 10
        assert np.array_equal(read_all(images), expected)
        assert np.array_equal(read_all(ForkingPickler.loads(message)), expected)


def test_images_that_exceed_available_memory_are_decoded_on_demand(synthetic_dataset, monkeypatch):
    split = load_dataset(synthetic_dataset).get_split("train")
    config = DataConfig(size=64)
    cached = ImageCache(split, config)
    monkeypatch.setattr("yolo4.data.image_cache.get_available_memory", lambda: 100_000)
    on_demand = ImageCache(split, config)
    assert cached.is_decoded and not on_demand.is_decoded
    assert all(np.array_equal(cached[i], on_demand[i]) for i in range(len(split)))


def test_concurrent_ranks_write_one_file_outside_the_data(data, decode_calls, cache_directory):
    files = set(data.rglob("*"))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(open_cache, [data] * 3))
    assert len(decode_calls) == 20 and len(list(cache_directory.rglob("*.rgb"))) == 1
    assert set(data.rglob("*")) == files


def test_edited_image_or_truncated_file_rebuilds_the_cache(data, cache_directory):
    open_cache(data)
    path = data / "train/images/00003.jpg"
    status = path.stat()
    path.write_bytes(path.with_name("00004.jpg").read_bytes())
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    expected = read_all(open_cache(data, "off"))
    assert np.array_equal(read_all(open_cache(data)), expected)
    (cache_file,) = cache_directory.rglob("*.rgb")
    os.truncate(cache_file, 1000)
    assert np.array_equal(read_all(open_cache(data)), expected)


def test_each_size_has_its_own_file(data):
    assert [open_cache(data, size=size)[0].shape[0] for size in (64, 96, 64)] == [64, 96, 64]


@pytest.mark.parametrize("mode", ["off", "disk"])
def test_second_start_does_not_decode_every_image(data, mode, decode_calls, monkeypatch):
    monkeypatch.setattr("yolo4.training.trainer.PREVIEW_BATCH_COUNT", 0)
    monkeypatch.setattr("yolo4.training.trainer.Trainer.run", lambda *_: 1 / 0)
    decode_counts = []
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            train_small_model(data, None, f"data.cache={mode}")
        decode_counts.append(len(decode_calls))
        decode_calls.clear()
    assert decode_counts == [len(list(data.rglob("*.jpg"))), 0]


@pytest.mark.parametrize("mode", ["off", "disk"])
def test_image_corrupted_after_the_first_run_is_named(data, mode, cache_directory):
    train_small_model(data, None, f"data.cache={mode}", "train.epochs=1")
    os.truncate(data / "train/images/00007.jpg", 1000)
    with pytest.raises(yolo4.UserError, match=r"00007.jpg: the image is corrupt"):
        train_small_model(data, "second", f"data.cache={mode}")
    assert not os.path.lexists("second") and not list(cache_directory.rglob("*.partial"))


def test_invalid_cache_directory_is_rejected(data, monkeypatch):
    with pytest.raises(yolo4.UserError, match="inside the data"):
        train_small_model(data, None, "data.cache=disk", f"data.cache_directory={data / 'cache'}")
    assert not (data / "cache").exists()
    with pytest.raises(yolo4.UserError, match=r"needs data\.cache=disk"):
        train_small_model(data, None, "data.cache_directory=cache")
    with pytest.raises(yolo4.UserError, match=r"data\.cache_directory is ~no-such-user"):
        train_small_model(data, None, "data.cache=disk", "data.cache_directory=~no-such-user/cache")
    monkeypatch.setattr(disk_cache.shutil, "disk_usage", lambda _: SimpleNamespace(free=10))
    with pytest.raises(yolo4.UserError, match=r"cannot write the image cache: it needs.*are free"):
        train_small_model(data, None, "data.cache=disk")
