"""The edits to ONNX graphs that make an export a quarter of the size."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from sril.runtime.graph_builder import FUSED, OPSETS, quantised

EMBEDDING = "embedding"
_LEAST_WORTH_SHRINKING = 4096


def shrink_weights(encoder: onnx.ModelProto) -> onnx.GraphProto:
    """Store large weights in 8 bits. ONNX Runtime restores them once, and computes in float32."""
    graph, constants, restoring = encoder.graph, [], []
    for tensor in graph.initializer:
        weight, name = numpy_helper.to_array(tensor), tensor.name
        if weight.dtype != "float32" or weight.ndim < 2 or weight.size < _LEAST_WORTH_SHRINKING:
            constants.append(tensor)
            continue
        parts = [f"{name}.int8", f"{name}.scales"]
        constants += map(numpy_helper.from_array, quantised(weight, 127), parts, strict=True)
        restoring += [
            helper.make_node("Cast", parts[:1], [f"{name}.cast"], to=TensorProto.FLOAT),
            helper.make_node("Mul", [f"{name}.cast", parts[1]], [name]),
        ]
    nodes = [*restoring, *graph.node]
    return helper.make_graph(nodes, graph.name, graph.input, graph.output, constants)


def photo_by_photo(one_photo: bytes, input_name: str, side: int) -> onnx.GraphProto:
    """The runtime's graph for one photo, looped over a batch so that no answer depends on it."""
    body = onnx.load_from_string(one_photo).graph
    axis = numpy_helper.from_array(np.array([1]), "photo_axis")
    nodes = [
        helper.make_node("Unsqueeze", [input_name, axis.name], ["photos"]),
        helper.make_node("Scan", ["photos"], ["rows"], body=body, num_scan_inputs=1),
        helper.make_node("Flatten", ["rows"], [EMBEDDING]),
    ]
    given = helper.make_tensor_value_info(input_name, TensorProto.UINT8, ["batch", side, side, 3])
    result = helper.make_tensor_value_info(EMBEDDING, TensorProto.FLOAT, None)
    return helper.make_graph(nodes, "encoder", [given], [result], [axis])


def joined(encoder: onnx.GraphProto, decision: onnx.ModelProto) -> onnx.ModelProto:
    """One model, from the encoder's output and the decision's input, both named `EMBEDDING`."""
    second = onnx.compose.add_prefix_graph(
        decision.graph, "decision.", rename_inputs=False, rename_outputs=False
    )
    graph = helper.make_graph(
        [*encoder.node, *second.node],
        "sril",
        encoder.input,
        second.output,
        [*encoder.initializer, *second.initializer],
    )
    opsets = [*decision.opset_import, helper.make_opsetid(FUSED, OPSETS[FUSED])]
    return helper.make_model(graph, opset_imports=opsets, ir_version=decision.ir_version)
