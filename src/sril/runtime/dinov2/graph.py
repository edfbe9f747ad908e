"""The graph from one photo's pixels to its embedding.

It mirrors `networks/vit.py` and `networks/encoders.py`, and a test holds them together.
"""

import numpy as np

from sril.runtime.dinov2.encoder import HEAD_WIDTH, PATCH, Encoder, Weights, middle
from sril.runtime.graph_builder import ELEMENT_TYPES, FUSED, GraphBuilder, Value, quantised

# Without VNNI, x86 adds two uint8 x int8 products in 16 bits. 2 * 255 * 64 just fits, so no sum
# saturates, and every CPU computes the same integers.
_LARGEST_WEIGHT = 64


def encoder_graph(encoder: Encoder, weights: Weights) -> bytes:
    """An ONNX file whose input is uint8 (1, side, side, 3), and whose output is (1, width).

    It takes one photo, because int8 scales each layer's input by its own range.
    """
    network = _Network(weights, encoder.int8)
    op, side = network.op, encoder.image_size // PATCH
    tokens, parts = network.tokens("photo", encoder.image_size), []
    for block in range(encoder.depth):
        tokens = network.block(f"blocks.{block}", tokens)
        if block in encoder.pooled_blocks:
            with_class_token = block != encoder.pooled_blocks[-1]
            pooling = _pooling(side)[: 2 + with_class_token]
            parts.append(op("MatMul", pooling, network.standardised(tokens)))
    final = network.norm("norm", op("Gather", tokens, [0], axis=1))
    summaries = op("LpNormalization", op("Concat", *parts, final, axis=1), axis=2)
    columns = {"summaries": summaries, "final": final}
    joined = op("Concat", *(columns[name] for name in encoder.columns), axis=1)
    shape = [1, encoder.image_size, encoder.image_size, 3]
    return op.model("photo", shape, op("Flatten", joined))


def _pooling(side: int) -> np.ndarray:
    """(3, tokens): weights that give the mean patch, the mean middle patch and the class token."""
    patches = 1 + np.arange(side**2).reshape(side, side)
    groups = (patches, patches[middle(side), middle(side)], np.array([0]))
    return np.stack([np.bincount(g.ravel(), minlength=1 + side**2) / g.size for g in groups])


class _Network:
    def __init__(self, weights: Weights, int8: bool) -> None:
        self.op = GraphBuilder("encoder")
        self.weights = weights
        self.int8 = int8
        self.width = len(weights["norm.weight"])

    def tokens(self, pixels: Value, image_size: int) -> Value:
        """(1, 1 + patches, width). The normalisation of colours is folded into the weights."""
        op, weights, side = self.op, self.weights, image_size // PATCH
        whole_patches = op("Slice", pixels, [0, 0], [side * PATCH] * 2, [1, 2])
        shades = op("Cast", whole_patches, to=ELEMENT_TYPES["float32"])
        rows = op("Reshape", shades, [side, PATCH, side, -1])
        patches = op("Reshape", op("Transpose", rows, perm=[0, 2, 1, 3]), [1, side**2, -1])
        kernel = weights["patch_embed.proj.weight"] / weights["std"]
        bias = weights["patch_embed.proj.bias"] - (kernel * weights["mean"]).sum((1, 2, 3))
        embedded = op("MatMul", patches, kernel.transpose(2, 3, 1, 0).reshape(-1, self.width) / 255)
        tokens = op("Concat", weights["cls_token"] - bias, embedded, axis=1)
        return op("Add", tokens, weights["pos_embed"] + bias)

    def block(self, name: str, tokens: Value) -> Value:
        op = self.op
        projected = self.linear(f"{name}.attn.qkv", self.norm(f"{name}.norm1", tokens))
        query, key, value = op.several(3, "Split", projected, axis=2, num_outputs=3)
        heads = self.width // HEAD_WIDTH
        mixed = op("MultiHeadAttention", query, key, value, num_heads=heads, domain=FUSED)
        tokens = op("Add", tokens, self.linear(f"{name}.attn.proj", mixed, f"{name}.ls1.gamma"))
        hidden = self.linear(f"{name}.mlp.fc1", self.norm(f"{name}.norm2", tokens))
        hidden = op("FastGelu" if self.int8 else "Gelu", hidden, domain=FUSED)
        return op("Add", tokens, self.linear(f"{name}.mlp.fc2", hidden, f"{name}.ls2.gamma"))

    def linear(self, name: str, tokens: Value, layer_scale: str | None = None) -> Value:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        if f"{name}.delta.up" in self.weights:
            weight = weight + self.weights[f"{name}.delta.up"] @ self.weights[f"{name}.delta.down"]
        if layer_scale:
            gamma = self.weights[layer_scale]
            weight, bias = weight * gamma[:, None], bias * gamma
        if not self.int8:
            return self.op("Add", self.op("MatMul", tokens, weight.T), bias)
        values, scales = quantised(weight, _LARGEST_WEIGHT)
        return self.op(
            "DynamicQuantizeMatMul", tokens, values.T, scales.ravel(), "", bias, domain=FUSED
        )

    def norm(self, name: str, tokens: Value) -> Value:
        scale, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return self.op("LayerNormalization", tokens, scale, bias, epsilon=1e-6)

    def standardised(self, tokens: Value) -> Value:
        return self.op("LayerNormalization", tokens, np.ones(self.width), epsilon=1e-5)
