"""What to do about an evaluation's figures."""

import json

from tracemill.dataset.evaluations import Speed
from tracemill.dataset.runs.results import Staged
from tracemill.recipe import Recipe, Source
from tracemill.steps.evaluate.intervals import quotient

_WORTHWHILE = 1.05  # two starts of the same server can differ by a few percent


def whether_to_generate(with_it: Speed, without: Speed) -> tuple[bool, str]:
    """A run keeps its servers full, so that load decides."""
    gain = quotient(with_it.full_load, without.full_load)
    figure = f"a full server makes {gain} times the tokens"
    if gain.low > 1 and gain.value >= _WORTHWHILE:
        return True, f"Generate with it: {figure}. Name it in server.launch.drafter."
    if gain.high < 1:
        return False, f"Don't generate with it: {figure}."
    return False, f"Don't generate with it: {figure}, which is no clear gain."


def lines_for_more(recipe: Recipe, source: Source, staged: Staged, *, limit: int | None, is_greedy: bool) -> list[str]:
    """The lines that would double a source, and keep what is generated. None would if it is used up and greedy."""
    prompts = staged.prompts
    lines = [f"tokens: {2 * source.tokens}"] if source.tokens else []
    if limit and (limit < prompts or not staged.reading.whole):
        lines.append(f"limit: {min(2 * limit, prompts) if staged.reading.whole else 2 * limit}")
        if source.up_to and source.up_to < 2 * limit:
            lines.append(f"up_to: {2 * limit}")
    if lines:
        return lines
    if is_greedy:
        return []
    sampling = source.own_sampling | {"samples": 2 * recipe.sampling_of(source).samples}
    return ["sampling: {" + ", ".join(f"{name}: {json.dumps(value)}" for name, value in sampling.items()) + "}"]
