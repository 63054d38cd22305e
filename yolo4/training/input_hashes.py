"""Hashes of the files that a run reads. A checkpoint stores them, and a resume compares them."""

from pathlib import Path

from yolo4.config.schema import Config
from yolo4.data.dataset import DatasetSplit, DetectionDataset
from yolo4.data.fingerprints import hash_images, hash_labels, hash_model_files
from yolo4.errors import UserError
from yolo4.log import log_warning
from yolo4.serialization.checkpoint import load_checkpoint
from yolo4.serialization.migrations import State

_DESCRIPTIONS = {
    "data": "the training images or labels have",
    "images": "the training images or labels have",
    "val_data": "the validation images or labels have",
    "val_images": "the validation images or labels have",
    "teacher": "loss.teacher has",
    "style": "augment.style has",
}


def compute_input_hashes(config: Config, dataset: DetectionDataset) -> dict[str, str]:
    hashes = {}
    for prefix, split in (("", dataset.get_split("train")), ("val_", dataset.get_split("val"))):
        hashes[f"{prefix}data"] = hash_labels(split, dataset.classes)
        hashes[f"{prefix}images"] = hash_images(split) if config.data.path else "generated"
    style = config.augment.style if config.augment.enabled else None
    for key, path in (("teacher", config.loss.teacher), ("style", style)):
        hashes[key] = hash_model_files(path) if path else "none"
    return hashes


def check_inputs_are_unchanged(
    hashes: dict[str, str], state: State, dataset: DetectionDataset
) -> None:
    """A hash that an earlier checkpoint format lacks is not compared."""
    for key, value in hashes.items():
        if state.get(key) in (value, None):
            continue
        if key == "data" and "val_data" not in state and _may_be_read_differently(state, dataset):
            log_warning("this checkpoint is too old to tell whether the labels have changed since.")
            continue
        raise UserError(
            f"{dataset.source}: {_DESCRIPTIONS[key]} changed since the checkpoint. Restore the "
            "files, or start a new run from this one's weights with --weights."
        )


def _may_be_read_differently(state: State, dataset: DetectionDataset) -> bool:
    """Return whether an earlier release may have read other boxes from the same label files.

    Format 2's hash predates 1-based VOC coordinates and rotated boxes. Format 1's includes
    duplicate boxes, and it has no hash of the images to show that the data set is the same one.
    """
    return state["images"] is not None or dataset.get_split("train").duplicate_count > 0


def matches_checkpoint(model_path: Path, split: DatasetSplit) -> bool:
    """Return whether the run that contains `model_path` trained on exactly these images."""
    state = load_checkpoint(model_path if model_path.is_dir() else model_path.parent)
    if state is None:
        return False
    if state["images"] in (None, "generated"):
        return state["data"] == hash_labels(split, state["classes"])
    return state["images"] == hash_images(split)
