"""`embed`, and the scikit-learn estimator."""

import numpy as np
import pytest
from sklearn.model_selection import cross_val_score
from sklearn.utils.estimator_checks import check_estimator
from support import SIDE, labelled, quick_learner

import sril


def on_images():
    return sril.IncrementalClassifier(backbone="resnet8", settings={"image_size": SIDE})


def test_it_passes_scikit_learns_checks():
    results = check_estimator(sril.IncrementalClassifier(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


def test_cross_validation_on_paths_and_on_embeddings(pets):
    paths = sorted(pets.glob("*/*"))
    names = [path.parent.name for path in paths]
    assert cross_val_score(on_images(), paths, names, cv=3).mean() > 0.9
    embeddings = quick_learner().embed(paths)
    assert cross_val_score(sril.IncrementalClassifier(), embeddings, names, cv=3).mean() > 0.9


def test_partial_fit_brings_new_classes_and_keeps_the_labels_type():
    classifier = on_images()
    for name, label in (("cat", 10), ("dog", 2), ("ant", 7)):
        classifier.partial_fit(labelled({name: 8})[0], [label] * 8)
    new = labelled({"ant": 1, "cat": 1, "dog": 1}, draw=1)[0]
    assert classifier.classes_.tolist() == [2, 7, 10]
    assert classifier.predict(new).tolist() == [7, 10, 2]
    np.testing.assert_allclose(classifier.predict_proba(new).sum(1), 1, atol=1e-5)
    assert classifier.fit(new, list("xyz")).learner_.classes == ["x", "y", "z"]


def test_embed_gives_one_row_an_image_or_names_the_bad_one(pets):
    learner = quick_learner()
    before = learner.embed(pets)
    learner.learn(pets)
    assert before.dtype == np.float32 and len(before) == 24
    np.testing.assert_array_equal(learner.embed(pets), before)
    with pytest.raises(sril.SrilError, match=r"missing\.jpg"):
        learner.embed([pets, "missing.jpg"])
