"""Frozen embeddings, shared among runs."""

from pathlib import Path

import pytest
from support import same_tensors, tensors, write_photos

import sril
from sril.experiments import stored_embeddings
from sril.methods.frozen.ncm import NearestClassMean
from sril.networks.cifar_resnet import CifarResNet

ALL = 3 * (4 + 2)


@pytest.fixture
def embedded(monkeypatch, tmp_path):
    """Runs in a new folder, and returns how many images went through the network."""
    monkeypatch.setenv("SRIL_CACHE", str(tmp_path / "cache"))
    write_photos(Path("data/train"), dict.fromkeys("abc", 4))
    write_photos(Path("data/test"), dict.fromkeys("abc", 2), draw=1)
    sizes, features = [], CifarResNet.features
    monkeypatch.setattr(
        CifarResNet, "features", lambda self, x: sizes.append(len(x)) or features(self, x)
    )

    def run(method="ncm", **options):
        sizes.clear()
        out = f"runs/{len(list(Path('runs').glob('*')))}"
        usual = {"data": "folders", "first_classes": 2, "precision": "float32"}
        sril.run("digits", method, data="data", out=out, overrides=usual, **options)
        return sum(sizes)

    return run


def test_another_head_or_split_embeds_nothing_and_learns_the_same(embedded):
    assert [embedded(), embedded(), embedded(reuse_embeddings=False)] == [ALL, 0, ALL]
    assert same_tensors(*(tensors(sril.load(f"runs/{n}/model")) for n in (1, 2)))
    assert embedded("discriminant", features="final", order=2, first_classes=3) == 0
    write_photos(Path("data/train"), {"a": 1}, draw=2)
    assert embedded() == 1


def test_whatever_changes_an_embedding_is_part_of_its_key(embedded, monkeypatch):
    class Mine(NearestClassMean):
        pass

    embedded()
    for change in (
        {"seed": 2},  # Other weights.
        {"image_size": 12},
        {"stream": True},
        {"normalise": False},
        {"features": "layers"},
        {"precision": "bfloat16"},
        {"method": Mine},
    ):
        assert embedded(**change) == ALL, change
    monkeypatch.setattr(stored_embeddings, "package_digest", lambda: "edited")
    assert embedded() == ALL


def test_the_cache_keeps_to_its_size_and_outlasts_damage(embedded, monkeypatch):
    def size():
        return sum(file.stat().st_size for file in Path("cache/embeddings").iterdir())

    embedded()
    monkeypatch.setattr(stored_embeddings, "MOST_BYTES", limit := 2 * size())
    assert [embedded(seed=seed) for seed in (2, 1, 3, 1)] == [ALL, 0, ALL, 0]
    assert size() <= limit
    for file in Path("cache/embeddings").iterdir():
        file.write_bytes(file.read_bytes()[:-5])
    assert embedded() == ALL
