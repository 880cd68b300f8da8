"""Graders: from a reply and its reference to a score, or to None if it can't be graded."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from importlib import metadata
from typing import SupportsFloat

from tracemill.errors import FatalError, UsageError
from tracemill.model.digest import digest
from tracemill.model.grading import answers
from tracemill.model.grading.helper import Helper
from tracemill.model.user_functions import Candidate, load_function
from tracemill.recipe import Source
from tracemill.recipe.judging import UserFunction

Scoring = Callable[[Candidate], float | None]

_REVISION = 1  # raise it when a built-in grader's result changes, so that stored replies are graded again
_MATH_SECONDS, _OWN_SECONDS = 30, 300
FIRST_OPTION = {"choice": None, "choice_from_0": 0, "choice_from_1": 1}


@dataclass(frozen=True)
class Grader:
    score: Scoring
    code: str  # changes whenever a score might
    sees_the_row: bool = False  # and not only the reference


def load_grader(source: Source) -> Grader | None:
    grade, title = source.grade, f"The grader of source {source.label}"
    if grade is None:
        return None
    if isinstance(grade, UserFunction):
        code = load_function(grade, key := f"Source {source.label}, grade", title).code
        return Grader(partial(_in_time, _own_helper(grade.model_dump_json(), key, title, code), title), code, True)
    if grade == "math":
        try:
            return Grader(_mathematical, digest(_REVISION, grade, metadata.version("math-verify")))
        except metadata.PackageNotFoundError:
            raise UsageError(
                f"Source {source.label} has `grade: math`, which needs math-verify. On every worker, install "
                "tracemill with its extra: pip install '.[math]'."
            ) from None
    compare = answers.exact if grade == "exact" else partial(answers.choice, first=FIRST_OPTION[grade])
    return Grader(partial(_against_reference, compare), digest(_REVISION, grade))


def _against_reference(compare: Callable[[str, str], float | None], candidate: Candidate) -> float | None:
    return None if candidate.reference is None else compare(candidate.content, candidate.reference)


def _load_math() -> Scoring:
    answers.mathematical("1", "1")  # its first call takes seconds
    return partial(_against_reference, answers.mathematical)


_MATH = Helper("math-verify", _load_math, _MATH_SECONDS)


def _mathematical(candidate: Candidate) -> float | None:
    try:
        score: float | None = _MATH(candidate)
    except TimeoutError:  # an answer such as 9^{9^{9^9}}, which math-verify counts as wrong when it can
        return 0
    return score


@lru_cache(maxsize=8)
def _own_helper(given: str, key: str, title: str, code: str) -> Helper:
    """One for all the chunks in this process, for as long as its `code` stays the same."""
    return Helper(title, partial(_load_own, given, key, title), _OWN_SECONDS)


def _load_own(given: str, key: str, title: str) -> Scoring:
    function = load_function(UserFunction.model_validate_json(given), key, title)

    def score(candidate: Candidate) -> float | None:
        if (result := function(candidate)) is None:
            return None
        if not (isinstance(result, SupportsFloat) and math.isfinite(result)):
            raise FatalError(f"{title} returned {result!r:.80}. It must return a number, true, false or None.")
        return float(result)

    return score


def _in_time(helper: Scoring, title: str, candidate: Candidate) -> float | None:
    try:
        return helper(candidate)
    except TimeoutError:
        raise FatalError(
            f"{title} took over {_OWN_SECONDS} s on row {candidate.source_id}. Give it a time limit of its own, and "
            "run again; every generation is kept."
        ) from None
