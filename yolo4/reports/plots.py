"""The images that a training run saves: augmented batches and learning curves."""

import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from yolo4.file_io import replace_atomically
from yolo4.losses.detection_loss import LOSS_NAMES
from yolo4.structures.targets import Targets
from yolo4.visualization.drawing import draw_boxes

MAX_SAMPLES = 16
MAX_COLUMNS = 4
GAP_PIXELS = 4  # between samples


def draw_samples(images: Tensor, targets: Targets, classes: list[str]) -> Iterator[Image.Image]:
    """Yield each image of a batch with its boxes. A caption includes a target weight below 1.

    Args:
        images: [B, 3, H, W] RGB values from 0 to 1.
        targets: The batch's padded targets.
        classes: The class names, by label.
    """
    pixel_values = images.permute(0, 2, 3, 1).mul(255).round().byte()
    tensors = (pixel_values, targets.boxes, targets.labels, targets.weights)
    arrays = [tensor.cpu().numpy() for tensor in tensors]
    for pixels, boxes, labels, weights in zip(*arrays, strict=True):
        is_valid = weights > 0
        captions = [
            f"{classes[label]} {weight:.2f}" if weight < 0.995 else classes[label]
            for label, weight in zip(labels[is_valid], weights[is_valid], strict=True)
        ]
        yield draw_boxes(pixels, boxes[is_valid], labels[is_valid].tolist(), captions)


def save_batch(images: Tensor, targets: Targets, classes: list[str], path: Path) -> None:
    """Save the first MAX_SAMPLES images from `draw_samples` as one grid."""
    samples = list(islice(draw_samples(images, targets, classes), MAX_SAMPLES))
    column_count = min(MAX_COLUMNS, len(samples))
    row_count = math.ceil(len(samples) / column_count)
    cell_width = samples[0].width + GAP_PIXELS
    cell_height = samples[0].height + GAP_PIXELS
    grid_size = (column_count * cell_width - GAP_PIXELS, row_count * cell_height - GAP_PIXELS)
    grid = Image.new("RGB", grid_size, "white")
    for index, sample in enumerate(samples):
        row, column = divmod(index, column_count)
        grid.paste(sample, (column * cell_width, row * cell_height))
    grid.save(path, quality=90)


def save_curves(history: list[dict[str, float]], path: Path) -> None:
    """Plot the losses, AP and learning rate in `history`, the records of metrics.jsonl, as PNG."""
    figure = Figure(figsize=(12, 3.6), dpi=90)
    figure.subplots_adjust(left=0.05, right=0.99, bottom=0.14, top=0.9, wspace=0.22)
    keys_by_title = {
        "Loss": [f"loss_{name}" for name in LOSS_NAMES],
        "Validation": ["AP", "AP50", "AP75"],
        "Learning rate": ["lr"],
    }
    for axes, (title, keys) in zip(figure.subplots(1, 3), keys_by_title.items(), strict=True):
        for key in keys:
            records = [record for record in history if key in record]
            epochs = [record["epoch"] for record in records]
            values = [record[key] for record in records]
            axes.plot(epochs, values, marker=".", label=key.removeprefix("loss_"))
        axes.set_title(title, loc="left")
        axes.set(xlabel="epoch", xlim=(0, None), ylim=(0, None))
        axes.grid(alpha=0.3)
        if len(keys) > 1:  # the legend goes above the plot, where it covers no data
            style = {"frameon": False, "borderaxespad": 0, "handlelength": 1, "columnspacing": 1}
            axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=len(keys), **style)
    with replace_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format="png")
