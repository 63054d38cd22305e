"""The only path from pixels to detections: validation, `eval` and `predict` all use it."""

import pickle
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby, islice
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch

from yolo4.inference.backends.factory import build_backend
from yolo4.inference.postprocess import BatchedDetections, apply_nms
from yolo4.inference.sources import ErrorHandler, Frame, Source, read_frames
from yolo4.inference.tta import (
    AugmentedView,
    InputImage,
    collate_views,
    count_views,
    get_images_per_batch,
    make_views,
)
from yolo4.log import log_warning
from yolo4.serialization.bundle import ExportedModel, ModelBundle
from yolo4.structures.detections import Detections

PREDICTION_SCORE_THRESHOLD = 0.25
EVALUATION_SCORE_THRESHOLD = 0.001


class Detector:
    """Detects objects in images and videos. `yolo4.load` returns one.

    It can be pickled and deep-copied, for example to send it to a worker process.

    Args:
        model: Its config gives the device, the input size, and the NMS and inference settings.
        default_score: The confidence threshold if `nms.score` is auto.

    Attributes:
        classes: The class names, which `Detections.labels` index.
        category_ids: The COCO category id of each class name.

    Raises:
        UserError: If the model's backend does not support the config's settings.
    """

    def __init__(
        self, model: ModelBundle | ExportedModel, default_score: float = PREDICTION_SCORE_THRESHOLD
    ):
        self.config = model.config
        self.classes = model.classes
        self.category_ids = dict(zip(model.classes, model.category_ids, strict=True))
        self.min_score = default_score if self.config.nms.score == "auto" else self.config.nms.score
        self._model = model
        self._backend = build_backend(model)
        self._has_warned_of_limit = False

    def __getstate__(self) -> dict[str, Any]:
        """Omit the backend: its sessions, locks and CUDA graphs belong to one process."""
        return {name: value for name, value in vars(self).items() if name != "_backend"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._backend = build_backend(self._model)

    def predict(self, images: Source | Iterable[Source]) -> list[Detections]:
        """Return the detections of each image or frame, in order.

        Args:
            images: Paths of files, directories or videos, or globs; PIL images; [H, W, 3] uint8
                RGB arrays; or [3, H, W] RGB tensors, uint8 or in 0..1. Arrays and tensors may
                have a batch dimension.

        Raises:
            UserError: If a file is unreadable, or an image has another type or shape.
        """
        return [detections for _, detections in self.stream(images)]

    def stream(
        self, images: Source | Iterable[Source], on_error: ErrorHandler | None = None
    ) -> Iterator[tuple[np.ndarray, Detections]]:
        """Lazily yield each image or frame as [H, W, 3] uint8 RGB, with its detections.

        Args:
            images: As for `predict`.
            on_error: Receives the error of each unreadable file or frame, which is then skipped.
                Without it, an unreadable file raises its error, and a frame logs a warning.
        """
        pending_frames: deque[Frame] = deque()  # read, and not yet yielded

        def iterate_images() -> Iterator[InputImage]:
            for frame in read_frames(images, get_images_per_batch(self.config.inference), on_error):
                # A caller's generator may reuse one buffer for every image.
                pending_frames.append(frame if frame.path else Frame(frame.pixels.copy()))
                yield InputImage.from_pixels(frame.pixels)

        limit = self.config.nms.max_detections
        for detections in self.detect(iterate_images()):
            pixels, path, frame_index = pending_frames.popleft()
            if len(detections) == limit and not self._has_warned_of_limit:
                self._has_warned_of_limit = True
                log_warning(f"{path or 'an image'} has reached nms.max_detections={limit}.")
            yield pixels, replace(detections, path=path, frame=frame_index)

    def detect(self, images: Iterable[InputImage]) -> Iterator[Detections]:
        """Lazily yield the detections of each decoded image, in order."""
        view_counts: deque[int] = deque()  # of each image that is not yet yielded

        def iterate_views() -> Iterator[AugmentedView]:
            for image in images:
                view_counts.append(count_views(image, self.config))
                yield from make_views(image, self.config)

        results = self._detect_views(iterate_views())
        for first_result in results:
            other_results = list(islice(results, view_counts.popleft() - 1))
            if other_results:
                yield self._merge_views([first_result, *other_results])
            else:
                yield first_result

    def _detect_views(self, views: Iterator[AugmentedView]) -> Iterator[Detections]:
        """Yield the detections of each view. Consecutive views of one size share a batch."""
        for _, same_size_views in groupby(views, lambda view: view.padded_size):
            while batch := list(islice(same_size_views, self.config.inference.batch)):
                yield from self._detect_batch(batch)

    @torch.inference_mode()
    def _detect_batch(self, views: list[AugmentedView]) -> list[Detections]:
        batch = self._backend.detect(collate_views(views), self.min_score)
        tensors = (batch.boxes, batch.scores, batch.labels, batch.keep)
        arrays = [tensor.cpu().numpy() for tensor in tensors]
        results = []
        for view, boxes, scores, labels, keep in zip(views, *arrays, strict=True):
            boxes, view_mask = view.map_boxes_to_image(boxes[keep])
            indices = np.flatnonzero(keep)[view_mask]
            results.append(
                Detections(boxes[view_mask], scores[indices], labels[indices], self.classes)
            )
        return results

    def _merge_views(self, results: list[Detections]) -> Detections:
        """Merge the detections of one image's views by NMS."""
        boxes = torch.from_numpy(np.concatenate([result.boxes for result in results]))
        scores = torch.from_numpy(np.concatenate([result.scores for result in results]))
        labels = torch.from_numpy(np.concatenate([result.labels for result in results]))
        order = scores.argsort(descending=True, stable=True)[None]  # a batch of one
        candidates = BatchedDetections(
            boxes[order], scores[order], labels[order], torch.ones_like(order, dtype=torch.bool)
        )
        limit = self.config.nms.max_detections
        if self.config.inference.tile:  # a very large image may have thousands of objects
            limit *= len(results)
        config = self.config.nms.model_copy(update={"max_detections": limit, "voting": False})
        merged = apply_nms(candidates, config, self.min_score)
        return Detections(
            merged.boxes[merged.keep].numpy(),
            merged.scores[merged.keep].numpy(),
            merged.labels[merged.keep].numpy(),
            self.classes,
        )


# multiprocessing would otherwise move each tensor to shared memory, with a file descriptor of its
# own, and a large model would exceed the limit of open files.
ForkingPickler.register(Detector, lambda detector: (pickle.loads, (pickle.dumps(detector),)))
