import numpy as np
import pytest

from tests.data.helpers import compute_redness, find_mask_box
from yolo4 import UserError
from yolo4.config.loading import load_config

EXAMPLES = "tests.data.transforms.example_transforms"


@pytest.mark.parametrize(
    "text",
    [
        "[{HorizontalFlip: {p: 1}}]",
        "[{RandomCrop: {width: 128, height: 100}}, {Transpose: {p: 1}}]",
        "[{OneOf: {p: 1, transforms: [VerticalFlip, {Affine: {scale: [5e-1, 0.9]}}]}}]",
        f"[{{{EXAMPLES}:make_flip: {{is_vertical: true}}}}]",
        f"[{{OneOf: {{p: 1, transforms: [{EXAMPLES}:make_flip]}}}}]",
        "[albumentations:Transpose]",
    ],
)
def test_boxes_match_the_transformed_pixels(render_rectangles, text):
    transforms = load_config("small", [f"augment.albumentations={text}"]).augment.albumentations
    pixels, boxes, weights = render_rectangles(albumentations=transforms)
    assert (pixels == render_rectangles(albumentations=transforms).pixels).all() and (
        pixels != render_rectangles().pixels
    ).any()
    assert (weights > 0).sum() > 20
    for image, box in zip(pixels[weights > 0], boxes[weights > 0], strict=True):
        assert np.abs(box - find_mask_box(compute_redness(image) > 0.5)).max() <= 1


def test_transforms_are_sampled_independently(render_rectangles):
    original = render_rectangles().boxes
    flipped = render_rectangles(albumentations=["HorizontalFlip", "VerticalFlip"]).boxes
    assert len(np.unique(np.abs(original - flipped)[:, :2] > 0.01, axis=0)) == 4


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        ("MotionBlurr", "Did you mean MotionBlur"),
        ({"CLAHE": {"clip": 2}}, "CLAHE.*'clip'"),
        ({"CLAHE": {"p": 7}}, "CLAHE.*p"),
        ("Normalize", "must be uint8 RGB"),
        ({"RandomCrop": {"width": 999, "height": 9}}, "a transform failed"),
        (f"{EXAMPLES}:missing", r"^augment\.albumentations: \S+:missing cannot be imported"),
        ({f"{EXAMPLES}:make_flip": {"axis": 1}}, "make_flip: .*unexpected keyword argument 'axis'"),
        (
            f"{EXAMPLES}:RandomShift",
            "RandomShift returned a RandomShift; .* use augment.transforms",
        ),
    ],
)
def test_invalid_transform_raises_a_user_error(render_rectangles, transform, message):
    with pytest.raises(UserError, match=message):
        render_rectangles(albumentations=[transform])
