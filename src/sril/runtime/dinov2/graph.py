"""The graph from one photo's pixels to its embedding.

It mirrors `networks/vit.py` and `networks/encoders.py`, and a test holds them together.
"""

import numpy as np

from sril.runtime.dinov2.encoder import HEAD_WIDTH, PATCH, Encoder, Weights, middle
from sril.runtime.graph_builder import ELEMENT_TYPES, FUSED, GraphBuilder, Value, quantised

# Without VNNI, x86 adds two uint8 x int8 products in 16 bits. 2 * 255 * 64 just fits, so no sum
# saturates, and every CPU computes the same integers.
_LARGEST_WEIGHT = 64
# The first block magnifies rounding: in int8, line drawings lost several points of accuracy.
_FIRST_INT8_BLOCK = 1
_EPSILON, _POOLING_EPSILON = 1e-6, 1e-5


def encoder_graph(encoder: Encoder, weights: Weights) -> bytes:
    """An ONNX file whose input is uint8 (1, side, side, 3), and whose output is (1, width).

    It takes one photo, because int8 scales each layer's input by its own range.
    """
    network = _Network(weights, encoder.int8)
    op, side = network.op, encoder.image_size // PATCH
    tokens, parts = network.tokens("photo", encoder.image_size), []
    for block in range(encoder.depth):
        if encoder.int8 and block == _FIRST_INT8_BLOCK:
            tokens = network.enter_int8(tokens)
        tokens = network.block(f"blocks.{block}", tokens)
        if block in encoder.pooled_blocks:
            with_class_token = block != encoder.pooled_blocks[-1]
            pooling = _pooling(side)[: 2 + with_class_token]
            pooled = op("MatMul", pooling, network.standardised(tokens, _POOLING_EPSILON))
            parts.append(network.unrotated(pooled))
    final = network.norm("norm", network.unrotated(op("Gather", tokens, [0], axis=1)))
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
        self._rotation: np.ndarray | None = None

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
        op, heads = self.op, self.width // HEAD_WIDTH
        projected = self._reading(f"{name}.attn.qkv", f"{name}.norm1", tokens)
        query, key, value = op.several(3, "Split", projected, axis=2, num_outputs=3)
        mixed = op("MultiHeadAttention", query, key, value, num_heads=heads, domain=FUSED)
        tokens = op("Add", tokens, self._writing(f"{name}.attn.proj", f"{name}.ls1", mixed))
        hidden = self._reading(f"{name}.mlp.fc1", f"{name}.norm2", tokens)
        hidden = op("Gelu" if self._rotation is None else "FastGelu", hidden, domain=FUSED)
        return op("Add", tokens, self._writing(f"{name}.mlp.fc2", f"{name}.ls2", hidden))

    def enter_int8(self, tokens: Value) -> Value:
        """From here on, products are in int8 and tokens are rotated, as in QuaRot (2024).

        A few channels are far larger than the rest, and would set the step of all. The rotation
        spreads them out. It is folded into each later layer, so it changes no result.
        """
        self._rotation = _rotation(self.width)
        self._inverse = self.op("Transpose", rotation := self.op.constant(self._rotation))
        return self.op("MatMul", tokens, rotation)

    def unrotated(self, rows: Value) -> Value:
        return rows if self._rotation is None else self.op("MatMul", rows, self._inverse)

    def norm(self, name: str, tokens: Value) -> Value:
        scale, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return self.op("LayerNormalization", tokens, scale, bias, epsilon=_EPSILON)

    def standardised(self, tokens: Value, epsilon: float) -> Value:
        return self.op("LayerNormalization", tokens, np.ones(self.width), epsilon=epsilon)

    def _reading(self, layer: str, norm: str, tokens: Value) -> Value:
        """A linear layer after a layer norm."""
        weight, bias = self._layer(layer)
        if self._rotation is None:
            return self._linear(self.norm(norm, tokens), weight, bias)
        scale, shift = self.weights[f"{norm}.weight"], self.weights[f"{norm}.bias"]
        folded = (weight * scale) @ self._rotation, bias + weight @ shift
        return self._linear(self.standardised(tokens, _EPSILON), *folded)

    def _writing(self, layer: str, layer_scale: str, rows: Value) -> Value:
        """A linear layer whose scaled output is added to the tokens."""
        (weight, bias), gamma = self._layer(layer), self.weights[f"{layer_scale}.gamma"]
        weight, bias = weight * gamma[:, None], bias * gamma
        if self._rotation is not None:
            weight, bias = self._rotation.T @ weight, bias @ self._rotation
        return self._linear(rows, weight, bias)

    def _layer(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        weight = self.weights[f"{name}.weight"]
        if f"{name}.delta.up" in self.weights:
            weight = weight + self.weights[f"{name}.delta.up"] @ self.weights[f"{name}.delta.down"]
        return weight, self.weights[f"{name}.bias"]

    def _linear(self, rows: Value, weight: np.ndarray, bias: np.ndarray) -> Value:
        op = self.op
        if self._rotation is not None:
            values, scales = quantised(weight, _LARGEST_WEIGHT)
            return op("DynamicQuantizeMatMul", rows, values.T, scales[:, 0], "", bias, domain=FUSED)
        if not self.int8:
            return op("Add", op("MatMul", rows, weight.T), bias)
        values, scales = quantised(weight, 127)  # Only to keep an export small.
        restored = op("Mul", op("Cast", values.T, to=ELEMENT_TYPES["float32"]), scales.T)
        return op("Add", op("MatMul", rows, restored), bias)


def _rotation(width: int) -> np.ndarray:
    """An orthogonal matrix that mixes all channels and keeps their mean, so layer norms commute.

    The cosine transform puts the mean in the first channel, and a reflection spreads it back.
    """
    channels = np.arange(width)
    cosines = np.cos(np.pi * (channels[:, None] + 0.5) * channels / width)
    normal = width**-0.5 - (channels == 0)
    reflection = np.eye(width) - 2 * np.outer(normal, normal) / (normal @ normal)
    return (cosines / np.linalg.norm(cosines, axis=0) @ reflection).astype(np.float32)
