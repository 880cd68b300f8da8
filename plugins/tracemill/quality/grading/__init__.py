"""Graders: from a reply and its reference to a score, or to None if either can't be read."""

import threading
from collections.abc import Callable
from functools import partial
from importlib import metadata, resources

from tracemill.digest import digest
from tracemill.errors import UsageError
from tracemill.quality.grading import amounts, options, texts
from tracemill.quality.grading.listed import options_in
from tracemill.quality.grading.marks import before_a_further_question
from tracemill.quality.grading.references import answers_of
from tracemill.quality.runner import Job, Runner, TooCostly
from tracemill.quality.runner.child import Loaded
from tracemill.quality.user_functions import Candidate, Function, as_score, call_in, load_function
from tracemill.recipe import Source
from tracemill.recipe.judging import UserFunction

# For each `choice` grader, the number by which a reference means option A.
FIRST_OPTION = {"choice": None, "choice_from_0": 0, "choice_from_1": 1}
_TEXT_GRADERS = {"exact": texts.exact, "verbatim": texts.verbatim}


def load_grader(source: Source, runner: Runner, stop: threading.Event) -> Function | None:
    grade = source.grade
    if grade is None:
        return None
    if isinstance(grade, UserFunction):
        key = f"Source {source.label}, grade"
        title = f"The grader of source {source.label}"
        return load_function(grade, runner, stop, key=key, title=title, convert=as_score)
    if grade == "math":
        try:
            code = digest(rules(), grade, metadata.version("math-verify"))
        except metadata.PackageNotFoundError:
            raise UsageError(
                f"Source {source.label} has `grade: math`, which needs math-verify. On every worker, install "
                "tracemill with its extra: pip install '.[math]'."
            ) from None
        return Function(partial(_math_in_runner, runner), code, sees_the_row=False)
    if grade in FIRST_OPTION:
        call = partial(_with_options, partial(options.score, first=FIRST_OPTION[grade]))
    else:
        call = partial(_against_reference, _TEXT_GRADERS[grade])
    return Function(lambda candidate, _: call(candidate), digest(rules(), grade), sees_the_row=False)


def rules() -> str:
    """A digest of the built-in graders' source, so that stored replies are graded again after any change to it."""
    files = [file for file in resources.files(__name__).iterdir() if file.name.endswith(".py")]
    return digest(sorted((file.name, file.read_text(encoding="utf-8")) for file in files))


def right_reply(grade: str, reference: str) -> str:
    """A reply that gives the reference's own answer, on which a built-in grader can be tried."""
    if grade in FIRST_OPTION:
        answers = options.right_letters(reference, FIRST_OPTION[grade])
    elif grade == "math":
        answers = [f"\\boxed{{{answer}}}" for answer in amounts.of_reference(reference)]
    else:
        answers = answers_of(reference)
    return answers[0] if answers else ""


def _with_options(compare: Callable[..., float | None], candidate: Candidate) -> float | None:
    return _against_reference(partial(compare, listed=options_in(candidate.messages)), candidate)


def _against_reference(compare: Callable[[str, str], float | None], candidate: Candidate) -> float | None:
    if candidate.reference is None:
        return None
    score = compare(candidate.content, candidate.reference)
    first_part = before_a_further_question(candidate.content)
    if first_part != candidate.content and compare(first_part, candidate.reference) != score:
        return None  # the last answer may be to another question, or the first to a part of this one
    return score


def _load_math() -> Loaded:
    from tracemill.quality.grading import mathematics  # only here, since it needs the extra and takes seconds

    mathematics.score("x + x", "2x")  # the first call takes seconds too, which no reply's limit should bear

    def grade(candidate: Candidate) -> float | None:
        told = [message["content"] for message in candidate.messages if message["role"] in ("system", "user")]
        return _with_options(partial(mathematics.score, question="\n".join(told)), candidate)

    return Loaded(grade)


# math-verify's own limits go by the clock, so on a busy machine they would change scores.
_MATH = Job("math-verify", _load_math, seconds=600, if_too_slow="Give this machine less to do", processor_seconds=10)


def _math_in_runner(runner: Runner, candidate: Candidate, stop: threading.Event) -> float | None:
    try:
        score: float | None = call_in(runner, _MATH, candidate, stop)
    except TooCostly:  # an answer such as 9^{9^{9^9}}
        return None
    return score
