import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import yolo4
from tests.data.helpers import write_yolo
from tests.helpers import train_small_model, write_text
from yolo4.config.schema import DataConfig
from yolo4.data.dataset import make_split
from yolo4.data.holdout import compute_fingerprints, ensure_val_split, split_train_val
from yolo4.data.images import read_image_header
from yolo4.data.load import load_dataset

ONE_EPOCH = "train.epochs=1"


def write_sample(root, name, seed):
    """The box's left edge is `seed`, which identifies the image after any renaming."""
    path = root / "images" / f"{name}.png"
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(256, size=(32, 128, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path)
    write_text(root / "labels" / f"{name}.txt", f"0 {(seed + 8) / 128} 0.5 0.125 0.5\n")
    write_text(root / "classes.txt", "thing\n")


def move_sample(root, name, new_name):
    for kind, suffix in (("images", "png"), ("labels", "txt")):
        target = root / kind / f"{new_name}.{suffix}"
        target.parent.mkdir(exist_ok=True)
        (root / kind / f"{name}.{suffix}").rename(target)


@pytest.fixture
def data(tmp_path):
    for seed in range(20):
        write_sample(tmp_path / "data", f"day1/{seed}", seed)
    return tmp_path / "data"


def get_seeds(split):
    return set(split.boxes[:, 0].round().astype(int).tolist())


def get_val_seeds(data, **settings):
    return get_seeds(ensure_val_split(load_dataset(data), DataConfig(**settings)).get_split("val"))


def list_scored_seeds(model, data, **options):
    shutil.rmtree("scores", ignore_errors=True)
    yolo4.evaluate(model, data, out="scores", **options)
    annotations = json.loads(Path("scores/labels.json").read_text())["annotations"]
    return sorted(round(annotation["bbox"][0]) for annotation in annotations)


def remove_trained_images(path):
    with safe_open(path, "pt") as file:
        metadata = {key: value for key, value in file.metadata().items() if key != "trained_images"}
    save_file({name: tensor.clone() for name, tensor in load_file(path).items()}, path, metadata)


@pytest.fixture(scope="module")
def distinct_images(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    for seed in range(12):
        write_sample(root, seed, seed)
    return list(map(read_image_header, sorted((root / "images").iterdir())))


@given(st.lists(st.integers(0, 11), min_size=2), st.floats(0.01, 0.99), st.integers(0, 99))
def test_copies_of_an_image_are_in_the_same_split(distinct_images, indices, fraction, seed):
    split = make_split([distinct_images[index] for index in [0, 1, *indices]], [])
    splits = split_train_val(split, DataConfig(val_fraction=fraction, split_seed=seed))
    train_paths, val_paths = ({image.path for image in part.images} for part in splits.values())
    assert train_paths and val_paths and not train_paths & val_paths
    assert sum(map(len, splits.values())) == len(split)


def test_seeded_val_split_keeps_boxes_with_their_images(tmp_path, capsys):
    dataset = load_dataset(write_yolo(tmp_path, [[(0, i, 1, 9, 9)] for i in range(20)]))

    def list_val_numbers(seed):
        splits = ensure_val_split(dataset, DataConfig(split_seed=seed)).splits
        numbers = {
            name: [int(image.path.stem) for image in split.images] for name, split in splits.items()
        }
        for name, split in splits.items():
            assert split.boxes[:, 0].round().tolist() == [
                numbers[name][i] for i in split.image_indices
            ]
        assert sorted(numbers["train"] + numbers["val"]) == list(range(20))
        return numbers["val"]

    assert list_val_numbers(0) == list_val_numbers(0) != list_val_numbers(1)
    assert "16 for training and 4 for validation" in capsys.readouterr().err


def test_uncompressed_images_that_differ_in_one_pixel_have_different_fingerprints(tmp_path):
    for value in (0, 1):
        image = Image.new("L", (640, 480))
        image.putpixel((3, 3), value)
        image.save(tmp_path / f"{value}.bmp")
    split = make_split(list(map(read_image_header, tmp_path.iterdir())), [])
    assert len(set(compute_fingerprints(split))) == 2


def test_check_reports_copies_in_unsplit_data(data):
    write_sample(data, "day2/copy", 3)
    (message,) = yolo4.check(data).problems["duplicate_image"].examples
    assert re.search(r"day2.copy\.png is a copy of .*day1.3\.png", message)


def test_changed_files_never_put_a_trained_image_into_val(data):
    val_seeds = get_val_seeds(data)
    run = train_small_model(data, None, ONE_EPOCH)
    assert list_scored_seeds(run, data) == sorted(val_seeds) and len(val_seeds) == 4
    write_sample(data, "day2/0", 50)
    for seed in range(20):
        move_sample(data, f"day1/{seed}", f"moved/{seed + 7}")
    write_sample(data, "day2/copy", min(set(range(20)) - val_seeds))
    exported = yolo4.export(run, "safetensors", "model.safetensors", precision="fp16")
    assert list_scored_seeds(exported, data) == [*sorted(val_seeds), 50]
    assert len(list_scored_seeds(run, data, split="all")) == 22


def test_fine_tuned_weights_list_earlier_training_images(data):
    val_seeds = get_val_seeds(data) & get_val_seeds(data, val_fraction=0.6, split_seed=1)
    first_run = train_small_model(data, None, ONE_EPOCH)
    overrides = [f"train.weights={first_run.folder}", "data.val_fraction=0.6", "data.split_seed=1"]
    run = train_small_model(data, None, ONE_EPOCH, *overrides)
    assert list_scored_seeds(run, data) == sorted(val_seeds)
    assert run.metrics["images"] == len(val_seeds)


def test_explicit_val_split_excludes_training_images(tmp_path):
    root = tmp_path / "data"
    for name, seeds in (("train", range(8)), ("val", range(7, 11))):
        for seed in seeds:
            write_sample(root, f"{name}/{seed}", seed)
    run = train_small_model(root, None, ONE_EPOCH)
    assert run.metrics["images"] == 3
    move_sample(root, "train/0", "val/0")
    assert list_scored_seeds(run, root) == [8, 9, 10]
    assert list_scored_seeds(run, root, split="all") == sorted([7, *range(11)])
    for kind in ("images", "labels"):
        shutil.rmtree(root / kind / "val")
    with pytest.raises(yolo4.UserError, match=r"trained on all of its 7 images.*--split all"):
        yolo4.evaluate(run, root)


def test_weights_without_fingerprints_are_scored_only_on_verified_data(data):
    val_seeds = sorted(get_val_seeds(data, split_by="name"))
    run = train_small_model(data, None, ONE_EPOCH, "data.split_by=name")
    remove_trained_images(run.folder / "best.safetensors")
    assert list_scored_seeds(run, data) == val_seeds
    copy = shutil.copy(run.folder / "best.safetensors", "copy.safetensors")
    assert list_scored_seeds(copy, data, overrides=["data.split_by=name"]) == val_seeds
    with pytest.raises(yolo4.UserError, match=r"data\.split_by=name"):
        yolo4.evaluate(copy, data)
    write_sample(data, "day2/0", 50)
    with pytest.raises(yolo4.UserError, match="do not list their training images"):
        yolo4.evaluate(run, data)
