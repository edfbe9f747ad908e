"""Bringing a run's `run.json` and `results.json` up to date as they are read.

This is the only module that knows how earlier runs differ from today's.
"""

import re
from typing import Any

from sril.data.imagenet import CLASSES as IMAGENETS

FORMAT_VERSION = 2
Json = dict[str, Any]

ADDED_SETTINGS: dict[str, Json] = {
    "momentum": {
        "first_lr": None,
        "lr_drops": [0.5, 0.75],
        "lr_drop_factor": 0.1,
        "freeze_batch_norm": False,
        "auto_augment": False,
        "cutout": 0.0,
        "optimizer": "sgd",
        "warmup": 0.0,
        "lora_rank": 0,
        "lora_blocks": 8,
        "lora_lr": 1e-3,
        "training_size": None,
    },
    "lambda_gmc": {"classifier": "cnn", "adapt_below": 100.0},
    "memory_total": {"first_muon": 0.0},
    "discriminant_scale": {
        "cell_share": 0.5,
        "cell_threshold": 0.5,
        "patch_share": 0.0,
        "half_precision": False,
    },
    "sril-analytic": {"quadratic_share": 0.0},
    "lambda_gfd": {"map_floor": 0.0, "replay_ratio": 0.5, "adapt_below": 100.0},
}
"""Settings that a run may lack, with the values that it had in effect.

A key says which runs: those of that method or plug-in, or those that have that setting.
"""
REMOVED_SETTINGS: dict[str, tuple[str, ...]] = {}
"""Settings that a run may list although they had no effect on it. Keys are as above."""
_ADDED_TO_PROTOCOL: Json = {
    "conditions": [],
    "tasks": None,
    "task_identity": False,
    "stream": False,
    "domains": [],
    "class_order": [],
    "bicubic_crop": False,
    "normalise": True,
    "shots": None,
    "imbalance": None,
    "imbalance_ranks": "shuffled",
    "online": False,
    "measurements": 50,
}


def current_log(log: Json) -> Json:
    identity = _ADDED_TO_PROTOCOL | current_settings(log["identity"], log["identity"]["method"])
    if log["format_version"] == 1:
        log = log | {
            "format_version": 2,
            "colours": "as-stored",
            "unrecorded": _unrecorded(identity),
        }
    return log | {"sril_code": log.get("sril_code"), "identity": identity}


def current_results(results: Json) -> Json:
    published = results.get("published")
    return {
        "task_identity": False,
        "images": None,
        "initial_weights": None,
        **results,
        "protocol": _ADDED_TO_PROTOCOL | results["protocol"],
        "settings": current_settings(results["settings"], results["method"]),
        "published": published and {"method": "sril", "departures": [], "rivals": {}} | published,
    }


def current_settings(settings: Json, method: str) -> Json:
    marks = {*method.split("+"), *settings}
    added = {
        k: v for mark in marks & ADDED_SETTINGS.keys() for k, v in ADDED_SETTINGS[mark].items()
    }
    removed = {name for mark in marks & REMOVED_SETTINGS.keys() for name in REMOVED_SETTINGS[mark]}
    kept = {name: value for name, value in settings.items() if name not in removed}
    return kept | {name: added[name] for name in sorted(added.keys() - kept.keys())}


def identity_as_recorded(identity: Json, log: Json) -> Json:
    """Format 1 knew a user's method by its own file alone, the part outside the brackets."""
    if "unrecorded" not in log or "method_code" not in identity:
        return identity
    return identity | {"method_code": re.sub(r"\(\w+\)", "", identity["method_code"]) or None}


def _unrecorded(identity: Json) -> list[str]:
    """What format 1 could not tell had changed."""
    doubts = {
        "the content of its photos": identity["stream"] or identity["data"] in IMAGENETS,
        "its weights file": identity["weights"]
        or re.search(r"[/\\]|\.(safetensors|pth?|bin|ckpt)$", identity["backbone"]),
        "the code that its method uses": "method_code" in identity,
    }
    return [what for what, applies in doubts.items() if applies]
