"""Compare launch settings on a run's own work.

Each try is the `serve` and `generate` steps under another launch. It ends by pausing the chunks, so that the journal
has every token, and the next try goes on with the replies that were in flight.
"""

import logging
import time
from contextlib import closing, suppress
from typing import Any

from msgspec.structs import replace

from tracemill.dataset.runs.tuning import TUNING, Try, Tuning
from tracemill.dataset.runs.usage import unit_of
from tracemill.errors import TracemillError
from tracemill.launch.plan.sizing import size_for
from tracemill.recipe import Recipe
from tracemill.recipe.connections import Connections
from tracemill.recipe.form import Choices
from tracemill.steps.pipeline import planned_run
from tracemill.steps.run import Run, perform
from tracemill.steps.tune.comparison import SLICES, gain_of
from tracemill.steps.tune.lines import lines_for, with_setting
from tracemill.steps.tune.search import Search
from tracemill.steps.tune.stint import TOO_FEW_PROMPTS, Stint

log = logging.getLogger(__name__)

_SLICES_IN_ALL = 100  # of the time


def tune_recipe(recipe: Recipe, seconds: float, connections: Connections | None = None) -> Tuning:
    """A new run that ends after its tuning, and publishes nothing. The next run goes on from its replies."""
    with planned_run(recipe, connections, Choices(tune_seconds=seconds)) as run:
        try:
            return perform(tune, run)
        finally:
            run.release_servers()


def tune(run: Run) -> Tuning:
    """Step: try settings for the run's `tune_seconds`, and make the best the run's own. A repeat goes on from there."""
    tuning = run.folder.read(TUNING, Tuning) or Tuning()
    if not tuning.ended:
        tuning = _try_settings(run, tuning)
        run.folder.write(TUNING, tuning)
        log.info("Tuning has ended: %s.", tuning.ended)
    if tuning.lines:
        run.change_recipe(with_setting(run.settings.recipe, tuning.ranked[0].setting))
    return tuning


def _try_settings(run: Run, tuning: Tuning) -> Tuning:
    if not run.folder.plan().chunks:
        return replace(tuning, ended="every prompt has its reply, so there is no work to try settings on")
    seconds = run.settings.tune_seconds or 0
    began = time.monotonic() - tuning.seconds
    slice_seconds = seconds / _SLICES_IN_ALL
    search = _search_for(run)
    running: Try | None = None
    while not (ended := _why_to_end(run, tuning, seconds - tuning.seconds - (SLICES + 2) * slice_seconds)):
        if not (step := search.next_step(tuning)):
            ended = "no setting is left that could lift the limit"
            break
        if tuning.tries:
            run.release_servers(keep_jobs=True)
        blank = Try(len(tuning.tries) + 1, step.setting, step.move, step.base)
        log.info("Try %s: %s", blank.number, blank.setting)
        run.folder.write(TUNING, replace(tuning, trying=blank.setting))
        first = tuning.tries[0] if tuning.tries else None
        stint = Stint(run, blank, first, slice_seconds=slice_seconds, deadline=began + seconds)
        try:
            running = _rated(stint.result(), tuning)
        except BaseException:
            with suppress(TracemillError):  # the first error is the one to tell
                run.folder.write(TUNING, tuning)
            raise
        began += stint.starts.waited
        tuning = replace(tuning, tries=[*tuning.tries, running], seconds=time.monotonic() - began, trying=None)
        if tuning.ranked:
            tuning = replace(tuning, lines=lines_for(run.settings.recipe, tuning.ranked[0].setting))
        if not first:
            tuning = replace(tuning, unit=unit_of(reading.gpus for reading in stint.gauge.servers.values()))
        run.folder.write(TUNING, tuning)
        _log(running)
    if tuning.ranked and tuning.ranked[0] is not running:
        run.release_servers(keep_jobs=True)
    return replace(tuning, trying=None, ended=ended)


def _why_to_end(run: Run, tuning: Tuning, seconds_for_a_start: float) -> str | None:
    budget = run.budget()
    budget.poll()
    if reason := budget.spent():
        return reason
    if not tuning.tries:
        return None
    if tuning.tries[-1].failure == TOO_FEW_PROMPTS:
        return "too few prompts are left"
    if not tuning.ranked:
        return "the recipe's own setting could not be measured"
    # The quickest, since the first start may have read the weights from a cold disk, or compiled kernels.
    if seconds_for_a_start < min(each.start_seconds for each in tuning.ranked):
        return "the time left is too short for another try"
    return None


def _search_for(run: Run) -> Search:
    with closing(run.servers()) as servers:
        size = servers.topology.size

    def fits_the_host(flags: dict[str, Any]) -> bool:
        with closing(run.servers()) as servers:
            machine = servers.groups[0].surveys()[0].machine
            copies = servers.topology.launch.likely_replicas
        sizing = size_for(size, machine, model_context=run.settings.model.context, asked=flags)
        return not sizing.tight and copies * sizing.needed < machine.memory

    return Search(run.recipe, size, fits_the_host)


def _rated(new: Try, tuning: Tuning) -> Try:
    """Against the best so far. A difference within the noise is none."""
    if new.measured is None:
        return new
    if not tuning.ranked:
        return replace(new, rate=new.measured.rate)
    best = tuning.ranked[0]
    gain = gain_of(new.slices, best)
    return replace(new, gain=gain, rate=best.rate * gain.factor if gain.is_real or gain.is_loss else best.rate)


def _log(ended: Try) -> None:
    if ended.failure:
        log.warning("Try %s is passed over: %s", ended.number, ended.failure)
    else:
        gain = f" Its gain is {ended.gain}." if ended.gain else ""
        log.info("Try %s is measured. Its limit is %s.%s", ended.number, ended.limit.in_words, gain)
