"""`sril run` and `sril list`."""

from pathlib import Path
from typing import Annotated

import typer

from sril.cli.common import Changes, Device, parse_changes, print_table


def run(
    recipe: Annotated[
        str, typer.Argument(help="A built-in name (see `sril list`) or a TOML file.")
    ],
    method: Annotated[str | None, typer.Option(help="The default is the recipe's.")] = None,
    data: Annotated[
        Path | None, typer.Option(help="The official data set, or train/ and test/ class folders.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The default is a folder under runs/.")] = None,
    order: Annotated[int, typer.Option(help="The class order, from 0.")] = 0,
    seed: int = 1,
    device: Device = None,
    changes: Changes = None,
) -> None:
    """Run one experiment. The same command again resumes it."""
    overrides = parse_changes(changes)
    from sril.experiments import runner
    from sril.experiments.report import summary_table

    results = runner.run(
        recipe,
        method,
        data=data,
        out=out,
        order=order,
        seed=seed,
        device=device,
        overrides=overrides,
    )
    print_table(summary_table(results))


def list_names() -> None:
    """List the recipes and the methods."""
    from sril.experiments.recipe import built_in_names, load_recipe
    from sril.methods.registry import METHODS

    print_table(
        [("Recipes", ""), *((f"  {n}", load_recipe(n).description) for n in built_in_names())]
    )
    print_table([("Methods", ""), *((f"  {n}", method.summary) for n, method in METHODS.items())])
