"""DINOv2, the default backbone, as an ONNX graph that is built from its weights without torch."""
