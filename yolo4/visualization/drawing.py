"""Draws boxes and captions."""

import colorsys
import re
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from yolo4.visualization.fonts import find_font

HUE_STEP = 0.618034  # the golden ratio, which spreads the hues of any number of classes


def draw_boxes(
    image: np.ndarray, boxes: np.ndarray, labels: Sequence[int], captions: Sequence[str]
) -> Image.Image:
    """Return a copy of `image` with boxes and captions. Earlier boxes are drawn on top.

    Args:
        image: [H, W, 3] uint8 RGB.
        boxes: [N, 4] xyxy in pixels.
        labels: Class indices. They select the colors, and replace names that no font can draw.
    """
    canvas = Image.fromarray(image)
    draw = ImageDraw.Draw(canvas)
    # Captions that scale with a very large image would cover its small objects.
    median_side = float(np.median((boxes[:, 2:] - boxes[:, :2]).max(1))) if len(boxes) else 0
    reference_size = round(min(max(canvas.size), max(640, 12 * median_side)))
    font_size = max(10, reference_size // 50)
    line_width = max(1, round(reference_size / 350))
    for box, label, caption in reversed(list(zip(boxes.tolist(), labels, captions, strict=True))):
        color = get_class_color(label)
        font = find_font(caption, font_size)
        if font is None:
            caption = re.sub(r"^.*[^\x00-\x7f]\S*", f"class {label}", caption, flags=re.DOTALL)
            font = find_font(caption, font_size)
        draw.rectangle(box, outline=color, width=line_width)
        _, _, text_width, text_height = draw.textbbox((2, 0), caption, font)
        x = max(0, min(box[0], canvas.width - text_width))
        y = max(0, box[1] - text_height - 1)
        draw.rectangle((x, y, x + text_width + 1, y + text_height + 1), fill=color)
        draw.text((x + 2, y), caption, fill="black", font=font)
    return canvas


def get_class_color(label: int) -> str:
    """Return the color of a class index as "#rrggbb"."""
    channels = colorsys.hsv_to_rgb((0.15 + label * HUE_STEP) % 1, 0.65, 255)
    return "#" + bytes(map(int, channels)).hex()
