"""Users' transforms, which the tests name by import path."""

import numpy as np

rng_values = []  # the first random number of each call of `record_rng`


def identity(image, boxes, rng):
    return image, boxes


def flip_horizontally(image, boxes, rng):
    flipped_boxes = boxes.copy()
    flipped_boxes[:, [0, 2]] = image.shape[1] - boxes[:, [2, 0]]
    return image[:, ::-1], flipped_boxes


def record_rng(image, boxes, rng):
    rng_values.append(rng.random())
    return image, boxes


def shift_boxes_left(image, boxes, rng):
    return image, boxes - [50, 0, 50, 0]


def drop_first_box(image, boxes, rng):
    boxes[:1] = 0
    return image, boxes.tolist()


def raise_key_error(image, boxes, rng):
    raise KeyError("density")


class RandomShift:
    """Shifts the image to the right. Its lambda makes an instance unpicklable."""

    def __init__(self):
        self.sample_offset = lambda rng: rng.integers(1, 20)

    def __call__(self, image, boxes, rng):
        offset = self.sample_offset(rng)
        shifted = np.zeros_like(image)
        shifted[:, offset:] = image[:, :-offset]
        return shifted, boxes + np.array([offset, 0, offset, 0])


class NeedsArgument:
    def __init__(self, strength):
        self.strength = strength


class NotCallable:
    pass


def make_flip(is_vertical=False):
    """Return an albumentations transform."""
    import albumentations

    flip_class = albumentations.VerticalFlip if is_vertical else albumentations.HorizontalFlip
    return flip_class(p=1)
