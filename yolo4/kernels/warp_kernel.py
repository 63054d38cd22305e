# mypy: disable-error-code="no-untyped-def"
"""Warps tiles from images on the GPU. `data.transforms.render` is the reference."""

import triton
import triton.language as tl


@triton.jit
def load_pixel(image, row_stride, x, y, channel, mask, left, top, right, bottom, background):
    """Return one channel of the pixel (x, y), or `background` outside the source box."""
    in_source_box = mask & (x >= left) & (x < right) & (y >= top) & (y < bottom)
    value = tl.load(image + (y * row_stride + x) * 3 + channel, in_source_box)
    return tl.where(in_source_box, value.to(tl.float32), background)


@triton.jit(do_not_specialize=["tile_count", "width", "height"])
def warp_tiles_kernel(
    images, int_params, float_params, output, tile_count, width, height, BLOCK: tl.constexpr
):
    """Sample each tile bilinearly, and blend it into `output`, [B, height, width, 3] uint8.

    Each program writes BLOCK bytes of one row.

    For each sample and tile, `int_params` has 10 values: the destination box, the source box, and
    the image's byte offset and width. `float_params` has 8: the affine map from the output to the
    image, the opacity and the background value.
    """
    first_byte = tl.program_id(0) * BLOCK
    y = tl.program_id(1)
    sample = tl.program_id(2)
    byte = first_byte + tl.arange(0, BLOCK)
    x = byte // 3
    channel = byte % 3
    color = tl.zeros((BLOCK,), tl.float32)
    for tile in range(sample * tile_count, (sample + 1) * tile_count):
        ints = int_params + 10 * tile
        floats = float_params + 8 * tile
        x1, y1 = tl.load(ints).to(tl.int32), tl.load(ints + 1).to(tl.int32)
        x2, y2 = tl.load(ints + 2).to(tl.int32), tl.load(ints + 3).to(tl.int32)
        if (y >= y1) & (y < y2) & (first_byte < 3 * x2) & (first_byte + BLOCK > 3 * x1):
            left, top = tl.load(ints + 4).to(tl.int32), tl.load(ints + 5).to(tl.int32)
            right, bottom = tl.load(ints + 6).to(tl.int32), tl.load(ints + 7).to(tl.int32)
            image = images + tl.load(ints + 8)
            row_stride = tl.load(ints + 9).to(tl.int32)
            u = tl.load(floats) * x + tl.load(floats + 1) * y + tl.load(floats + 2)
            v = tl.load(floats + 3) * x + tl.load(floats + 4) * y + tl.load(floats + 5)
            opacity = tl.load(floats + 6)
            background = tl.load(floats + 7)
            in_tile = (x >= x1) & (x < x2)
            column, row = tl.floor(u).to(tl.int32), tl.floor(v).to(tl.int32)
            sampled = tl.zeros((BLOCK,), tl.float32)
            for corner in tl.static_range(4):
                i, j = column + corner % 2, row + corner // 2
                value = load_pixel(
                    image, row_stride, i, j, channel, in_tile, left, top, right, bottom, background
                )
                sampled += value * (1 - tl.abs(u - i)) * (1 - tl.abs(v - j))
            color = tl.where(in_tile, color + opacity * (sampled - color), color)
    offset = (sample.to(tl.int64) * height + y) * (3 * width) + byte
    tl.store(output + offset, (color + 0.5).to(tl.uint8), x < width)
