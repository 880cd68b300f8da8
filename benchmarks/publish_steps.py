"""The steps after `generate` as separate processes: `STEP RECIPE [NUMBER COUNT]`.

`plan` and `conclude` also run under the release that is compared with, so only the others import what is newer.
"""

import json
import logging
import sys
from pathlib import Path

from tracemill.recipe import load_recipe
from tracemill.recipe.connections import Connections
from tracemill.steps import publish
from tracemill.steps.pipeline import conclude
from tracemill.steps.plan import plan
from tracemill.steps.prepare import new_run_id, prepare
from tracemill.steps.run import Run, perform
from tracemill.steps.stage import stage
from tracemill.steps.validate import validate


def plan_run(recipe_file: Path) -> Run:
    """A new run, up to its plan. Its reference is left beside the recipe."""
    recipe = load_recipe(recipe_file)
    run = prepare(recipe, new_run_id(), Connections())
    for source in recipe.sources:
        perform(stage, run, source.label)
    perform(plan, run)
    run.hold.release()
    recipe_file.with_name("run.json").write_text(json.dumps(run.ref))
    return run


def main(step: str, recipe_file: Path, numbers: list[int]) -> None:
    if step == "plan":
        if plan_run(recipe_file).folder.plan().chunks:
            sys.exit("The journal lacks some replies.")
        return
    run = Run.open(json.loads(recipe_file.with_name("run.json").read_text()), Connections())
    if step == "conclude":
        conclude(run)
    elif step == "validate":
        perform(validate, run)
        recipe_file.with_name("batches.json").write_text(str(perform(publish.count_batches, run)))
    else:
        perform(getattr(publish, step), run, *numbers)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    main(sys.argv[1], Path(sys.argv[2]), list(map(int, sys.argv[3:])))
