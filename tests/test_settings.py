"""How a method's settings are layered, and that none is accepted and then ignored."""

from pathlib import Path

import pytest

import sril
from sril.experiments.recipe import load_recipe
from sril.extend import RehearsalSettings, Search
from sril.methods import registry
from sril.methods.registry import method_named
from sril.methods.resolver import RecipeSettings, layers_of, resolve_settings, source_of


def test_each_layer_lies_over_the_last_and_says_where_a_value_came_from():
    recipe = RecipeSettings(
        {"lr": 0.3, "momentum": 0.1, "alpha": 0.2}, {"momentum": 0.5, "alpha": 0}
    )
    settings = resolve_settings("sril", {"alpha": 0.7}, recipe)
    layers = layers_of("sril", {"alpha": 0.7}, recipe)
    keys = ("proxies", "batch_size", "holdout", "lr", "momentum", "alpha")
    assert [(getattr(settings, key), source_of(key, layers)) for key in keys] == [
        (10, "the method's defaults"),
        (32, "the defaults for a pretrained backbone"),
        (0, "the defaults for a benchmark"),
        (0.3, "the recipe"),
        (0.5, "the recipe's table for the method"),
        (0.7, "an override"),
    ]


def test_a_bad_value_is_traced_to_the_recipe():
    with pytest.raises(sril.SrilError, match="lr = -1, from the recipe: "):
        resolve_settings("sril", {}, RecipeSettings({"lr": -1}, {}))


@pytest.mark.parametrize(
    ("method", "overrides", "message"),
    [
        ("si", {"task_identity": False}, "always told the task"),
        ("icarl", {"proxies": 3}, "proxies has no effect on icarl, which has head = 'linear'"),
        ("sril", {"lr_drops": [0.1]}, "decay = 'cosine'"),
        ("sril", {"memory": 7, "memory_total": 100}, "memory_total = 100"),
        ("sril-frozen", {"lambda_layout": 1}, "a frozen backbone"),
        ("alice", {"task_layers": False, "inhibition": False}, "task_layers = false"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(method, overrides, message):
    with pytest.raises(sril.SrilError, match=message):
        load_recipe("digits").resolve(method, overrides)


def test_a_recipe_gives_no_memory_to_a_method_that_has_none_of_its_own(monkeypatch):
    class Settings(RehearsalSettings):
        memory: int = 0

    monkeypatch.setattr(registry, "_registered", {})
    registry.register(type("Bare", (sril.extend.Incremental,), {"Settings": Settings}))
    Path("mine.toml").write_text("extends = 'digits'\n[settings]\nmemory = 9")
    recipe = load_recipe("mine.toml")
    assert recipe.resolve("replay", {})[1].memory == 9
    assert recipe.resolve("bare", {})[1].memory == 0
    assert recipe.resolve("bare", {"memory": 4})[1].memory == 4


def test_each_setting_declares_its_own_search():
    class Settings(RehearsalSettings):
        beta: float = 2.0
        tuned = ("beta",)

    assert Settings.searches() == {"beta": Search(origin=0)}
    assert method_named("alice").Settings.searches()["beta"] == Search(origin=1)
    joined = method_named("podnet+cwi").Settings.searches()
    assert joined.keys() == {"lambda_spatial", "lambda_embedding", "lambda_th"}
