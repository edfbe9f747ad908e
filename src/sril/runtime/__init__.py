"""Prediction without PyTorch, from a model folder or an ONNX export."""

from sril.runtime.classifier import Classifier
from sril.runtime.predictions import Candidate, Prediction

__all__ = ["Candidate", "Classifier", "Prediction"]
