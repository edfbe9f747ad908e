"""Writing the ICC profile of an RGB colour space, which Pillow can read but not make."""

import struct
from collections.abc import Sequence

import numpy as np

_D50 = np.array([0.9642, 1.0, 0.8249])
_BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)
_HEADER = struct.Struct(">I4xI12s12x4s28x12s48x")
_TAG_ENTRY = struct.Struct(">4sII")
_VERSION_2_1 = 0x02100000


def rgb_profile(white: Sequence[float], primaries: Sequence[float], light: np.ndarray) -> bytes:
    """`white` is x and y; `primaries` are those of red, green and blue in turn.

    `light` is the linear light, 0 to 1, at an even number of evenly spaced signals.
    """
    curve = (light.clip(0, 1) * 65535).round().astype(">u2")
    tags = {b"wtpt": b"XYZ \0\0\0\0" + _fixed_point(_D50)}
    for channel, xyz in zip((b"r", b"g", b"b"), _colorants(white, primaries), strict=True):
        tags[channel + b"XYZ"] = b"XYZ \0\0\0\0" + _fixed_point(xyz)
        tags[channel + b"TRC"] = struct.pack(">4s4xI", b"curv", len(curve)) + curve.tobytes()
    table = struct.pack(">I", len(tags))
    end = _HEADER.size + len(table) + _TAG_ENTRY.size * len(tags)
    for name, content in tags.items():
        table += _TAG_ENTRY.pack(name, end, len(content))
        end += len(content)
    header = _HEADER.pack(end, _VERSION_2_1, b"mntrRGB XYZ ", b"acsp", _fixed_point(_D50))
    return b"".join([header, table, *tags.values()])


def _colorants(white: Sequence[float], primaries: Sequence[float]) -> np.ndarray:
    """The XYZ of each primary as a row, adapted to D50 as a profile holds them."""
    x, y = np.reshape([*white, *primaries], (4, 2)).T
    xyz = np.stack([x, y, 1 - x - y]) / y
    balanced = xyz[:, 1:] * np.linalg.solve(xyz[:, 1:], xyz[:, 0])
    gains = (_BRADFORD @ _D50) / (_BRADFORD @ xyz[:, 0])
    return np.linalg.solve(_BRADFORD, gains[:, None] * (_BRADFORD @ balanced)).T


def _fixed_point(numbers: np.ndarray) -> bytes:
    return (numbers * 2**16).round().astype(">i4").tobytes()
