"""Batch norm, rewritten for Inductor's CPU code.

With few channels last, Inductor reduces over the batch on one thread, half fills its vectors, and
repeats each channel's square root at every pixel. These forms avoid all three.
"""

from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
_LANES = 32


def _is_narrow(x: Tensor) -> bool:
    """Whether one pixel's channels leave a vector part empty, so that rows must be the unit."""
    return x.shape[1] < _LANES


def _channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).float()


def _like(x: Tensor, values: Tensor) -> Tensor:
    return values.to(x.dtype).permute(0, 3, 1, 2)


def _channel_means(x: Tensor, values: Tensor) -> Tensor:
    channels = x.shape[1]
    partial = values.sum(1 if _is_narrow(x) else (1, 2))
    return partial.reshape(-1, channels).sum(0) * (channels / x.numel())


def _stored(x: Tensor, *per_channel: Tensor) -> Tensor:
    """Stacking makes Inductor store these, and not recompute them in the inner loop."""
    return torch.stack(
        [row.expand(x.shape[3], -1) if _is_narrow(x) else row for row in per_channel]
    )


def _forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    if x.ndim != 4 or weight is None or bias is None or running_mean is None or running_var is None:
        return NotImplemented
    values = _channels_last(x)
    if training:
        mean = _channel_means(x, values)
        variance = (_channel_means(x, values.square()) - mean.square()).clamp(min=0)
        count = x.numel() // x.shape[1]
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * (count / (count - 1)), momentum)
    else:
        mean, variance = running_mean, running_var
    inverse_deviation = (variance + eps).rsqrt()
    gain = weight * inverse_deviation
    scale, shift = _stored(x, gain, bias - mean * gain)
    return _like(x, values * scale + shift), mean, inverse_deviation


def _backward(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    mean: Tensor,
    inverse_deviation: Tensor,
    training: bool,
    eps: float,
    wanted: list[bool],
) -> Any:
    if x.ndim != 4 or weight is None or not training:
        return NotImplemented
    upstream, values = _channels_last(gradient), _channels_last(x)
    to_bias = _channel_means(x, upstream)
    to_weight = (_channel_means(x, upstream * values) - to_bias * mean) * inverse_deviation
    gain = weight * inverse_deviation
    slope = -gain * to_weight * inverse_deviation
    of_upstream, of_values, shift = _stored(x, gain, slope, -gain * to_bias - slope * mean)
    to_input = _like(x, upstream * of_upstream + values * of_values + shift)
    count = x.numel() // x.shape[1]
    return to_input, to_weight * count, to_bias * count


CPU_BATCH_NORM: dict[Any, Any] = {
    aten.native_batch_norm.default: _forward,
    aten.native_batch_norm_backward.default: _backward,
}
