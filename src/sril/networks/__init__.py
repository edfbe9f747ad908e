"""Backbones, trainable heads and fitted classifiers."""
