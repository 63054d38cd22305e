# mypy: disable-error-code="no-untyped-def"
"""Batch normalization and its activation: two passes over a feature map, and two for the gradient.

A channels-last feature map is a matrix of `row_count` pixels by `channel_count` channels. Each
program takes BLOCK_CHANNELS columns, and a strided subset of the blocks of BLOCK_ROWS rows. Triton
interprets annotations, so only the constants have them.
"""

import triton
import triton.language as tl


@triton.jit
def apply_activation(z, ACTIVATION: tl.constexpr):
    """Return the activation z · gate(z), and its derivative."""
    if ACTIVATION == "mish":  # tanh(softplus(z)) = n / (n + 2), so one exponential serves both
        e = tl.exp(tl.minimum(z, 20.0))
        n = e * (e + 2)
        r = 1 / (n + 2)
        gate = n * r
        gate_derivative = 4 * e * (e + 1) * r * r
    elif ACTIVATION == "silu":
        gate = 1 / (1 + tl.exp(-z))
        gate_derivative = gate * (1 - gate)
    elif ACTIVATION == "leaky":
        gate = tl.where(z > 0, 1.0, 0.1)
        gate_derivative = 0.0
    else:
        gate = 1.0
        gate_derivative = 0.0
    return z * gate, gate + z * gate_derivative


@triton.jit
def get_channels(channel_count, BLOCK_CHANNELS: tl.constexpr):
    channel = tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    return channel, channel < channel_count


@triton.jit
def load_float(pointer, mask):
    return tl.load(pointer, mask, other=0).to(tl.float32)


@triton.jit
def load_moments(x, sums, channel, channel_mask, row_count, channel_count):
    """Return mean and variance. `sums` are relative to the first row, to avoid cancellation."""
    mean = load_float(sums + channel, channel_mask) / row_count
    mean_square = load_float(sums + channel_count + channel, channel_mask) / row_count
    variance = tl.maximum(mean_square - mean * mean, 0.0)
    return mean + load_float(x + channel, channel_mask), variance


@triton.jit
def add_sums(sums, sum0, sum1, channel, channel_mask, channel_count):
    """Reduce `sum0` and `sum1` over rows, and add them atomically to `sums` [2, channel_count]."""
    tl.atomic_add(sums + channel, tl.sum(sum0, 0, keep_dims=True), channel_mask, sem="relaxed")
    tl.atomic_add(
        sums + channel_count + channel, tl.sum(sum1, 0, keep_dims=True), channel_mask, sem="relaxed"
    )


@triton.jit(do_not_specialize=["row_count"])
def moments_kernel(
    x, sums, row_count, channel_count, BLOCK_ROWS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr
):
    """Accumulate each channel's sum and sum of squares, relative to the first row, in `sums`."""
    channel, channel_mask = get_channels(channel_count, BLOCK_CHANNELS)
    origin = load_float(x + channel, channel_mask)
    value_sum = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    square_sum = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    for start in range(tl.program_id(1) * BLOCK_ROWS, row_count, tl.num_programs(1) * BLOCK_ROWS):
        row = (start + tl.arange(0, BLOCK_ROWS)[:, None]).to(tl.int64)
        mask = (row < row_count) & channel_mask
        value = tl.where(mask, load_float(x + row * channel_count + channel, mask) - origin, 0.0)
        value_sum += value
        square_sum += value * value
    add_sums(sums, value_sum, square_sum, channel, channel_mask, channel_count)


@triton.jit(do_not_specialize=["row_count"])
def forward_kernel(
    x, sums, weight, bias, running_mean, running_variance, output, momentum, eps,
    row_count, channel_count,
    ACTIVATION: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
):  # fmt: skip
    """Write the normalized and activated `x` to `output`, and update the running statistics."""
    channel, channel_mask = get_channels(channel_count, BLOCK_CHANNELS)
    mean, variance = load_moments(x, sums, channel, channel_mask, row_count, channel_count)
    scale = load_float(weight + channel, channel_mask) * tl.rsqrt(variance + eps)
    shift = load_float(bias + channel, channel_mask) - mean * scale
    for start in range(tl.program_id(1) * BLOCK_ROWS, row_count, tl.num_programs(1) * BLOCK_ROWS):
        row = (start + tl.arange(0, BLOCK_ROWS)[:, None]).to(tl.int64)
        offsets = row * channel_count + channel
        mask = (row < row_count) & channel_mask
        value, _ = apply_activation(load_float(x + offsets, mask) * scale + shift, ACTIVATION)
        tl.store(output + offsets, value, mask)
    if tl.program_id(1) == 0:
        old_mean = load_float(running_mean + channel, channel_mask)
        old_variance = load_float(running_variance + channel, channel_mask)
        unbiased_variance = variance * row_count / tl.maximum(row_count - 1, 1)
        tl.debug_barrier()  # several warps hold each channel: all read before any writes
        tl.store(running_mean + channel, old_mean + momentum * (mean - old_mean), channel_mask)
        tl.store(
            running_variance + channel,
            old_variance + momentum * (unbiased_variance - old_variance),
            channel_mask,
        )


@triton.jit(do_not_specialize=["row_count"])
def backward_kernel(
    x, sums, weight, bias, grad_output, row_stride, gradient_sums, output, eps,
    row_count, channel_count, IS_REDUCTION: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
):  # fmt: skip
    """Compute the gradients of bias and weight with IS_REDUCTION, and that of x without it.

    `row_stride` lets `grad_output` be a slice of a concatenation, without a copy.
    """
    channel, channel_mask = get_channels(channel_count, BLOCK_CHANNELS)
    mean, variance = load_moments(x, sums, channel, channel_mask, row_count, channel_count)
    inverse_std = tl.rsqrt(variance + eps)
    gamma = load_float(weight + channel, channel_mask)
    beta = load_float(bias + channel, channel_mask)
    if IS_REDUCTION:
        grad_bias = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
        grad_weight = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    else:  # divided by row_count, as the gradient of x needs them
        grad_bias = load_float(gradient_sums + channel, channel_mask) / row_count
        grad_weight = load_float(gradient_sums + channel_count + channel, channel_mask) / row_count
    for start in range(tl.program_id(1) * BLOCK_ROWS, row_count, tl.num_programs(1) * BLOCK_ROWS):
        row = (start + tl.arange(0, BLOCK_ROWS)[:, None]).to(tl.int64)
        offsets = row * channel_count + channel
        mask = (row < row_count) & channel_mask
        x_hat = (load_float(x + offsets, mask) - mean) * inverse_std
        _, derivative = apply_activation(x_hat * gamma + beta, ACTIVATION)
        grad_z = load_float(grad_output + row * row_stride + channel, mask) * derivative
        if IS_REDUCTION:
            grad_bias += grad_z
            grad_weight += grad_z * x_hat
        else:
            grad_x = (grad_z - grad_bias - x_hat * grad_weight) * (gamma * inverse_std)
            tl.store(output + offsets, grad_x, mask)
    if IS_REDUCTION:
        add_sums(gradient_sums, grad_bias, grad_weight, channel, channel_mask, channel_count)
