"""Samples of more than 8 bits, brought down to 8."""

import math

import numpy as np

_FULL_SCALE = 2**16 - 1
# Shares of the full scale. Data is stretched wholly below the first, and not at all above the
# second. Between them the stretch fades, so that two similar pictures never come out far apart.
_DIM = (1 / 4, 1 / 2)
_NARROW = (1 / 64, 1 / 16)
_NARROWEST_WINDOW = 32
_MOST_PATCHES = 2**20
_OUTLYING_SHARE = 1e-4
_ROWS_AT_ONCE = 256


def to_8_bits(samples: np.ndarray) -> np.ndarray:
    """(height, width) or (height, width, 3) as uint8, with one scale for all channels.

    16-bit data is divided by 257. Where it fills little of that range, as a 12-bit sensor's does,
    it is stretched so that its contrast survives. Floats may also run from 0 to 1 or to 255.
    """
    black, white = _window(*_robust_range(samples), is_float=samples.dtype.kind == "f")
    result = np.empty(samples.shape, np.uint8)
    for start in range(0, len(samples), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        result[rows] = _scaled(np.nan_to_num(samples[rows].astype(np.float32)), black, white)
    return result


def grey_to_8_bits_as_stored(samples: np.ndarray) -> np.ndarray:
    """The rule of `as-stored` colours. The keys of arrays depend on it, so it must not change."""
    values = np.nan_to_num(samples.astype(np.float32))
    low, high = float(values.min()), float(values.max())
    if samples.dtype.kind == "f" and low >= 0 and high <= 255:
        low, high = 0, (1 if high <= 1 else 255)
    elif low == high or (low >= 0 and 2**12 <= high <= _FULL_SCALE):
        low, high = 0, _FULL_SCALE
    return _scaled(values, low, high)


def _scaled(values: np.ndarray, black: float, white: float) -> np.ndarray:
    return ((values.clip(black, white) - black) * (255 / (white - black))).round().astype(np.uint8)


def _robust_range(samples: np.ndarray) -> tuple[float, float]:
    """The darkest and brightest levels that fill a 2x2 patch, as hot and dead pixels do not."""
    height, width = samples.shape[:2]
    stride = math.ceil(math.sqrt(height * width / _MOST_PATCHES))
    down, across = min(height - 1, 1), min(width - 1, 1)
    corners = [
        samples[top : height - down + top : stride, left : width - across + left : stride]
        for top in (0, down)
        for left in (0, across)
    ]
    patches = np.nan_to_num(np.stack(corners), posinf=0, neginf=0)
    low = float(np.quantile(patches.max(0), _OUTLYING_SHARE, method="lower"))
    high = float(np.quantile(patches.min(0), 1 - _OUTLYING_SHARE, method="higher"))
    return min(low, high), max(low, high)


def _window(low: float, high: float, is_float: bool) -> tuple[float, float]:
    """The levels that become black and white."""
    for nominal in (1, 255) if is_float else ():
        if -nominal / 4 <= low and high <= nominal * 5 / 4:  # Filters overshoot a little.
            return 0, nominal
    bottom, top = min(low, 0), max(high, _FULL_SCALE)
    whole, used = top - bottom, high - low
    dim = np.interp((high - bottom) / whole, _DIM, (1, 0))
    narrow = np.interp(used / whole, _NARROW, (1, 0))
    stretch = float(max(dim, narrow))
    if not stretch:
        return bottom, top
    width = max(used, _NARROWEST_WINDOW) ** stretch * whole ** (1 - stretch)
    # The window's spare room is shared as the full range's is, so a plain picture keeps its shade.
    black = low - (width - used) * (low - bottom) / (whole - used)
    return black, black + width
