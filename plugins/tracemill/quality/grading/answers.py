"""Whether two answers are the same, with their units, or as words, times or lists. None where that can't be told."""

import re
from decimal import Decimal
from math import gcd

from tracemill.quality.grading import amounts, notation
from tracemill.quality.grading.notation import Clock, Written
from tracemill.quality.grading.values import same_value, same_values

_RADIANS = re.compile(r"\\(?:pi|sin|cos|tan)")
_TRUTHS = {"yes": True, "true": True, "no": False, "false": False}
_UNIT_FACTORS = (60, 3600, 100, 10**3, 10**6, 10**9)  # between two units of one quantity


def same_answer(right: Written, given: Written) -> bool | None:
    if amounts.is_placeholder(given):
        return None
    if right.is_only_an_option or given.is_only_an_option:
        return right.option == given.option if right.option and given.option else None
    if right.words or given.words:
        return _same_words(right, given)
    if not (right.values and given.values):
        return None
    if right.clock and given.clock:
        return _same_time(right.clock, given.clock)
    if right.clock:
        return _same_ratio(right.clock, given)
    if given.clock:
        return _same_ratio(given.clock, right)
    if right.unit and given.unit and right.unit != given.unit:
        return None  # 500 cm may be 5 m
    same = same_values(_with_fractions(right, given), _with_fractions(given, right))
    if same is not False:
        return same
    if "deg" in (right.unit, given.unit) and _RADIANS.search(right.text + given.text):
        return None
    if bool(right.unit) != bool(given.unit) and _differ_by_a_unit(right, given):
        return None
    if _restates(right, given) or _restates(given, right) or _are_rounded_alike(right, given):
        return None
    if right.doubtful and given.doubtful:  # 3 million is not 3 thousand
        return False
    if not (right.doubtful or given.doubtful):
        return False
    may_be_same = same_values(right.doubtful or right.values, given.doubtful or given.values)  # but it may be 3
    return False if may_be_same is False else None


def _differ_by_a_unit(right: Written, given: Written) -> bool:
    """Only the question says what a bare 2 counts, so 120 minutes may be right."""
    if {right.unit, given.unit} & {"%", "deg"}:
        return False
    right_text = right.values[0]
    given_text = given.values[0]
    return any(
        same_value(rf"({one})\cdot {factor}", other)
        for one, other in ((right_text, given_text), (given_text, right_text))
        for factor in _UNIT_FACTORS
    )


def _restates(listing: Written, single: Written) -> bool:
    """Whether a list may give one value in several ways, as "1/3 or 0.33" does."""
    items = listing.text.split(", ")
    if len(items) != 2 or "," in single.text or listing.text.startswith(("(", "[")):
        return False
    return all(same_answer(single, notation.read(item)) is not False for item in items)


def _are_rounded_alike(right: Written, given: Written) -> bool:
    """Whether two lists with decimals, such as confidence intervals, may differ only in rounding and brackets."""
    right_items = right.text.strip("([])").split(",")
    given_items = given.text.strip("([])").split(",")
    if len(right_items) < 2 or len(right_items) != len(given_items) or "." not in right.text + given.text:
        return False
    pairs = zip(right_items, given_items, strict=True)
    return all(same_value(one.strip(), other.strip()) is not False for one, other in pairs)


def _same_words(right: Written, given: Written) -> bool | None:
    if right.text.casefold() == given.text.casefold():
        return True
    if right.words in _TRUTHS and given.words in _TRUTHS:
        return _TRUTHS[right.words] == _TRUTHS[given.words]
    if right.words in _TRUTHS or given.words in _TRUTHS:  # "stable" may be a yes or a no
        return None
    if right.words.isalpha() and given.words.isalpha() and right.words[:3] != given.words[:3]:
        return False
    return None


def _same_time(right: Clock, given: Clock) -> bool | None:
    if right.rest.removesuffix(":00") != given.rest.removesuffix(":00") or right.hour % 12 != given.hour % 12:
        return False
    halves = {_half_of_day(right), _half_of_day(given)}
    if halves == {"a", "p"}:
        return False
    return True if right.hour == given.hour or len(halves) == 1 else None


def _half_of_day(clock: Clock) -> str:
    if clock.half:
        return clock.half
    return "p" if clock.hour > 12 else ""


def _same_ratio(clock: Clock, other: Written) -> bool | None:
    """What looks like a time is surely a ratio only if the other answer is that ratio, in its lowest terms."""
    if clock.half or not clock.rest.isdigit() or gcd(clock.hour, int(clock.rest)) != 1:
        return None
    ratio = f"{clock.hour}/{int(clock.rest) or 1}"
    return True if same_values([ratio], other.values) else None


def _with_fractions(answer: Written, other: Written) -> tuple[str, ...]:
    """Beside a plain number, 6% is 6 or 0.06."""
    if answer.unit != "%" or other.unit == "%":
        return answer.values
    return *answer.values, *(_hundredth(value) for value in answer.values)


def _hundredth(value: str) -> str:
    if re.fullmatch(r"-?\d+\.\d+", value):  # it stays a decimal, which may have been rounded
        return f"{Decimal(value).scaleb(-2):f}"
    return f"({value.rpartition('=')[2]})/100"
