"""Writing an ONNX graph one operator at a time.

The `onnx` package would take the small install past its size, and importing it takes longer than
a whole prediction. So the few messages needed are encoded here, by their numbers in onnx.proto.
"""

import struct
from collections.abc import Iterable
from typing import Any

import numpy as np

FUSED = "com.microsoft"
"""The domain of ONNX Runtime's own operators."""
OPSETS = {"": 20, FUSED: 1}
ELEMENT_TYPES = {"float32": 1, "uint8": 2, "int8": 3, "int64": 7}
_IR_VERSION = 10
Value = str
"""The name of a tensor in the graph."""


class GraphBuilder:
    def __init__(self, name: str) -> None:
        self._name = name
        self._nodes: list[bytes] = []
        self._constants: list[bytes] = []

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> Value:
        """Add an operator. An input is a `Value`, or numbers, which become a constant."""
        return self.several(1, operator, *inputs, **attributes)[0]

    def several(
        self, outputs: int, operator: str, *inputs: Any, domain: str = "", **attributes: Any
    ) -> list[Value]:
        names = [f"{self._name}.{len(self._nodes)}.{number}" for number in range(outputs)]
        values = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        options = [_attribute(name, value) for name, value in attributes.items()]
        self._nodes.append(_message({1: values, 2: names, 4: operator, 5: options, 7: domain}))
        return names

    def constant(self, numbers: Any) -> Value:
        array = np.asarray(numbers)
        array = array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array
        name, kind = f"{self._name}.constant.{len(self._constants)}", array.dtype.name
        tensor = {1: list(array.shape), 2: ELEMENT_TYPES[kind], 8: name, 9: array.tobytes()}
        self._constants.append(_message(tensor))
        return name

    def model(self, pixels: Value, shape: list[int], output: Value) -> bytes:
        """The ONNX file of the graph from uint8 `pixels` of that shape to a float32 `output`."""
        ends = {11: _value_info(pixels, "uint8", shape), 12: _value_info(output, "float32", None)}
        graph = _message({1: self._nodes, 2: self._name, 5: self._constants, **ends})
        opsets = [_message({1: domain, 2: version}) for domain, version in OPSETS.items()]
        return _message({1: _IR_VERSION, 7: graph, 8: opsets})


def quantised(weight: np.ndarray, largest: int) -> tuple[np.ndarray, np.ndarray]:
    """int8 values up to +-`largest`, and the scale of each row, which restores `weight`."""
    peaks = np.abs(weight).max(tuple(range(1, weight.ndim)), keepdims=True)
    scales = np.maximum(peaks / largest, np.finfo(np.float32).tiny)
    return (weight / scales).round().astype(np.int8), scales


def _attribute(name: str, value: float | int | list[int]) -> bytes:
    field, kind = {float: (2, 1), int: (3, 2), list: (8, 7)}[type(value)]
    return _message({1: name, field: value, 20: kind})


def _value_info(name: Value, element: str, shape: list[int] | None) -> bytes:
    sizes = [] if shape is None else _message({1: [_message({1: size}) for size in shape]})
    return _message({1: name, 2: _message({1: _message({1: ELEMENT_TYPES[element], 2: sizes})})})


def _message(fields: dict[int, Any]) -> bytes:
    """Protocol Buffers' wire format. A list is a repeated field; integers are never negative."""
    return b"".join(
        part
        for number, values in fields.items()
        for value in (values if isinstance(values, list) else [values])
        for part in _field(number, value)
    )


def _field(number: int, value: int | float | str | bytes) -> Iterable[bytes]:
    if isinstance(value, int):
        return _varint(number << 3), _varint(value)
    if isinstance(value, float):
        return _varint(number << 3 | 5), struct.pack("<f", value)
    content = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2), _varint(len(content)), content


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
