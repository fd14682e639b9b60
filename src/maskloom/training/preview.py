"""`maskloom plan` for a recipe that has a model: a run's set-up, with no weights and no folder."""

from dataclasses import fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from maskloom.errors import OptionError, check_int
from maskloom.loader import Loader
from maskloom.recipe import MAX_RANKS
from maskloom.training.branch import branch_start
from maskloom.training.materials import gather
from maskloom.training.outline import outline
from maskloom.training.run_file import RunRequest
from maskloom.training.setting_up import plan_run


def preview(request: RunRequest) -> tuple[dict[str, Any], list[str]]:
    """The recipe's `world_size` is the number of processes to plan for."""
    recipe = dict(request.recipe)
    ranks = check_int("world_size", recipe.pop("world_size", 1), 1, MAX_RANKS)
    with TemporaryDirectory() as scratch:  # for text that can be read only once
        folder = Path(scratch, "run")
        branch = branch_start(request.options.branch_from, folder, None)
        saved = branch.state if branch else None
        found = gather(request._replace(recipe=recipe), folder, saved, False, True)
        found.source.load_shapes()
        options, method, batches, plan = plan_run(
            found.source, found.training, found.recipe, request.options, ranks, saved
        )
        if saved and method.optimizer != saved.method.optimizer:
            raise OptionError(f"a branch keeps its checkpoint's optimizer, {saved.method.optimizer}. Leave that out.")
        chosen = {field.name: getattr(batches.loader.recipe, field.name) for field in fields(batches.loader.recipe)}
        batches.loader = Loader(batches.loader.data, **chosen | {"rank": 0, "world_size": ranks})
        return outline(found, options, method, plan, batches)
