"""The `math` grader. It runs in the runner's child, on the main thread, and the caller has to limit its time.

Its comparisons give True, False, or None where it can't be told. Then the reply gets no score.
"""

import re
from collections.abc import Iterable
from decimal import Context, Decimal
from functools import lru_cache
from itertools import product
from math import gcd
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from latex2sympy2_extended.math_normalization import NormalizationConfig
from math_verify import verify
from math_verify.grader import should_treat_as_complex

from tracemill.quality.grading import amounts, formulas, notation
from tracemill.quality.grading.notation import Clock, Written

_NEVER = 86_400  # seconds; given no limit at all, math-verify warns
_DIGITS = 60  # to which values are worked out
_ENOUGH_DIGITS = 6  # a decimal with so many stands for the exact value that rounds to it
_ROUGH_DIGITS = 3  # so many are right in a result that was worked out with 3.14 for pi
_FLOAT_DIGITS = 15  # any further ones are a float's noise
_KEEP_CASE = ConversionConfig(lowercase_symbols=False)
_MEND_LATEX = NormalizationConfig(basic_latex=True, malformed_operators=True, boxed="none")
_INTEGER = re.compile(r"-?\d{1,600}", re.A)
_DECIMAL = re.compile(r"(?:[^=]*= ?)?(-?\d+\.\d+)(?: ?\\(?:times|cdot) ?10\^\{(-?\d{1,3})\})?")
_REPEATING = re.compile(r"(\d+)\.(\d*)\\overline\{(\d+)\}")
# The parser takes E for e, a gamma for a function, and a power T for a transpose. Rare letters stand in.
_STAND_INS = {"E": r"\omicron ", "I": r"\varsigma ", "T": r"\upsilon ", r"\Gamma": r"\varpi ", r"\gamma": r"\vartheta "}
_RESERVED = re.compile(r"_\w|_\{[^{}]*\}|\\Gamma\(|\\[a-zA-Z]+|[EIT]")  # but not in a subscript or a command
_RADIANS = re.compile(r"\\(?:pi|sin|cos|tan)")
_BASE = re.compile(r"\d_\{?(\d+)\}?$")
_IN_BRACKETS = re.compile(r"\((\d[\d.,]*)\)")
_THOUSANDS_POINT = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_TRUTHS = {"yes": True, "true": True, "no": False, "false": False}
_UNIT_FACTORS = (60, 3600, 100, 10**3, 10**6, 10**9)  # between two units of one quantity


def score(content: str, reference: str, listed: dict[str, str] | None = None) -> float | None:
    """`listed` has the text of the prompt's options, by their letters."""
    listed = listed or {}
    answers = amounts.of_reference(reference)
    if not answers:
        return None
    is_right = _any([_is_answer_of(content, answer, listed) for answer in answers])
    if is_right is None:
        return None
    if is_right:
        return 1.0
    if len(answers) > 1 and _is_answer_of(content, ", ".join(answers), listed):
        return None  # the list may be the parts of one answer
    other_meaning = _as_a_spreadsheet_means(reference)
    if other_meaning and _is_answer_of(content, other_meaning, listed):
        return None
    return 0.0


def _as_a_spreadsheet_means(reference: str) -> str | None:
    """Accounts write -3 as (3), and countries differ in what 1.234 and 1,234 are."""
    if found := _IN_BRACKETS.fullmatch(reference):
        return f"-{found[1]}"
    if _THOUSANDS_POINT.fullmatch(reference):
        return reference.replace(".", "")
    with_a_point = reference.replace(",", ".")
    return with_a_point if _THOUSANDS_POINT.fullmatch(with_a_point) else None


def _is_answer_of(content: str, answer: str, listed: dict[str, str]) -> bool | None:
    """Whether the reply gives this answer. A reply that states two has to be right in both, or wrong in both."""
    right = notation.read(answer)
    if amounts.is_placeholder(right):
        return None
    if not right.words and all(_parsed(value) is None for value in right.values):
        return None
    results: set[bool | None] = set()
    for given in amounts.of_reply(content, right):
        if listed and (right.is_only_an_option or given.is_only_an_option):
            results.add(_same_option(right, given, listed))
        else:
            results.add(_same_answer(right, given))
    return results.pop() if len(results) == 1 else None


def _same_option(right: Written, given: Written, listed: dict[str, str]) -> bool | None:
    """For a letter, and a letter or a value."""
    options = {letter: notation.read(text) for letter, text in listed.items()}
    if given.option and given.option not in options:
        return None
    if given.is_only_an_option:
        if any(option.text == given.text for letter, option in options.items() if letter != given.option):
            return None  # the letter is another option's value too
    elif given.option and given.values and not _same_answer(options[given.option], given):
        return None  # the value after the letter is not that option's
    right_letter = right.option or _letter_of(right, options)
    given_letter = given.option or _letter_of(given, options)
    return right_letter == given_letter if right_letter in options and given_letter else None


def _letter_of(value: Written, options: dict[str, Written]) -> str:
    """Empty unless the value is that of exactly one option."""
    letters = [letter for letter, option in options.items() if _same_answer(option, value)]
    return letters[0] if len(letters) == 1 else ""


def _any(results: Iterable[bool | None]) -> bool | None:
    """True if any result is true, and False only if all are false."""
    overall: bool | None = False
    for result in results:
        if result:
            return True
        if result is None:
            overall = None
    return overall


def _same_answer(right: Written, given: Written) -> bool | None:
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
    same = _same_values(_with_fractions(right, given), _with_fractions(given, right))
    if same is not False:
        return same
    if "deg" in (right.unit, given.unit) and _RADIANS.search(right.text + given.text):
        return None
    if bool(right.unit) != bool(given.unit) and _differ_by_a_unit(right, given):
        return None
    if _differ_by_a_hundred(right, given):
        return None
    if _restates(right, given) or _restates(given, right) or _are_rounded_alike(right, given):
        return None
    if right.doubtful and given.doubtful:  # 3 million is not 3 thousand
        return False
    if not (right.doubtful or given.doubtful):
        return False
    may_be_same = _same_values(right.doubtful or right.values, given.doubtful or given.values)  # but it may be 3
    return False if may_be_same is False else None


def _differ_by_a_unit(right: Written, given: Written) -> bool:
    """Only the question says what a bare 2 counts, so 120 minutes may be right."""
    if {right.unit, given.unit} & {"%", "deg"}:
        return False
    right_text = right.values[0]
    given_text = given.values[0]
    return any(
        _same_value(rf"({one})\cdot {factor}", other)
        for one, other in ((right_text, given_text), (given_text, right_text))
        for factor in _UNIT_FACTORS
    )


def _differ_by_a_hundred(right: Written, given: Written) -> bool:
    """Only the question says whether a bare rate is a fraction, a percentage or basis points."""
    if (right.unit and given.unit) or not {right.unit, given.unit} <= {"", "%"}:
        return False
    texts = (right.values[0], given.values[0])
    if not all(re.fullmatch(r"-?\d+(\.\d+)?", text) for text in texts) or "." not in "".join(texts):
        return False
    return any(_same_value(one, f"{Decimal(other).scaleb(-2):f}") is not False for one, other in (texts, texts[::-1]))


def _restates(listing: Written, single: Written) -> bool:
    """Whether a list may give one value in several ways, as "1/3 or 0.33" does."""
    items = listing.text.split(", ")
    if len(items) != 2 or "," in single.text or listing.text.startswith(("(", "[")):
        return False
    return all(_same_answer(single, notation.read(item)) is not False for item in items)


def _are_rounded_alike(right: Written, given: Written) -> bool:
    """Whether two lists with decimals, such as confidence intervals, may differ only in rounding and brackets."""
    right_items = right.text.strip("([])").split(",")
    given_items = given.text.strip("([])").split(",")
    if len(right_items) < 2 or len(right_items) != len(given_items) or "." not in right.text + given.text:
        return False
    pairs = zip(right_items, given_items, strict=True)
    return all(_same_value(one.strip(), other.strip()) is not False for one, other in pairs)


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
    return True if _same_values([ratio], other.values) else None


def _with_fractions(answer: Written, other: Written) -> tuple[str, ...]:
    """Beside a plain number, 6% is 6 or 0.06."""
    if answer.unit != "%" or other.unit == "%":
        return answer.values
    return *answer.values, *(_hundredth(value) for value in answer.values)


def _hundredth(value: str) -> str:
    if re.fullmatch(r"-?\d+\.\d+", value):  # it stays a decimal, which may have been rounded
        return f"{Decimal(value).scaleb(-2):f}"
    return f"({value.rpartition('=')[2]})/100"


def _same_values(right: Iterable[str], given: Iterable[str]) -> bool | None:
    return _any(_same_value(*pair) for pair in product(right, given))


def _same_value(right_text: str, given_text: str) -> bool | None:
    if _INTEGER.fullmatch(right_text) and _INTEGER.fullmatch(given_text):
        return int(right_text) == int(given_text)
    right = _parsed(right_text)
    given = _parsed(given_text)
    if right is None or given is None:
        return None
    if right_text == given_text:
        return True
    right_base = _BASE.findall(right_text)
    given_base = _BASE.findall(given_text)
    if right_base and given_base and right_base != given_base:  # the parser drops the 2 of 101_2
        return None
    try:
        return _compared(right, given, _decimal(right_text), _decimal(given_text))
    except Exception:  # sympy raises all kinds
        return None


def _compared(right: Any, given: Any, right_decimal: Decimal | None, given_decimal: Decimal | None) -> bool | None:
    """math-verify rounds to six places, and takes any two tiny values as equal. So it is given exact values."""
    right_number = _number(right)
    given_number = _number(given)
    if right_number is None or given_number is None:
        return _same_expression(right, given)
    if _close(right_number, given_number, _DIGITS - 10):
        are_equations = isinstance(right, sympy.Eq) and isinstance(given, sympy.Eq)
        if are_equations and right.lhs != given.lhs:  # x = 3 and y = 3 may be two lines, or two names for one value
            return None
        return True if _verified(_exact(right), _exact(given)) or right_number == given_number else None
    right_is_rounded = _is_rounded(right_decimal, given_number, is_exact=given_decimal is None)
    given_is_rounded = _is_rounded(given_decimal, right_number, is_exact=right_decimal is None)
    return _any([right_is_rounded, given_is_rounded])


def _same_expression(right: Any, given: Any) -> bool | None:
    """For two answers of which one or both are no plain number."""
    if _verified(_exact(right), _exact(given)):
        return not formulas.differ_in_case(right, given)
    has_decimals = right.has(sympy.Float) or given.has(sympy.Float)
    if has_decimals and _verified(right, given, places=2):
        return None
    return False if formulas.surely_differ(_exact(right), _exact(given)) else None


def _verified(right: Any, given: Any, places: int = _DIGITS) -> bool:
    return bool(
        verify(
            right,
            given,
            float_rounding=places,
            numeric_precision=_DIGITS,
            allow_set_relation_comp=True,
            timeout_seconds=_NEVER,
            raise_on_error=True,
        )
    )


def _is_rounded(decimal: Decimal | None, value: Any, *, is_exact: bool) -> bool | None:
    """Whether the decimal stands for the value. `is_exact` says that the value was not itself written as a decimal.

    None if it is the value rounded or cut short to a few digits: only the question says whether that will do.
    """
    if decimal is None or not value.is_real:
        return False
    _, digits, exponent = decimal.as_tuple()
    written = sympy.Rational(str(decimal))
    if len(digits) > _FLOAT_DIGITS:
        if _close(written, value, _FLOAT_DIGITS - 1):
            return True
        return _is_rounded(decimal.normalize(Context(prec=_FLOAT_DIGITS)), value, is_exact=is_exact)
    last_place = sympy.Integer(10) ** exponent
    off = abs(value) - abs(written)
    is_cut_short = is_exact and not value.is_integer and 0 < off < last_place
    if len(digits) < 2 or not (abs(value - written) <= last_place / 2 or is_cut_short):
        is_to_a_whole_number = value.is_Integer and abs(value - written) <= sympy.S.Half
        may_be_rough = is_to_a_whole_number or not value.is_Rational
        return None if may_be_rough and _close(value, written, _ROUGH_DIGITS) else False
    is_endless = is_exact and not (value * 10**_FLOAT_DIGITS).is_integer
    return True if is_endless and len(digits) >= _ENOUGH_DIGITS and value * written > 0 else None


def _close(one: Any, other: Any, digits: int) -> bool:
    if one.is_Rational and other.is_Rational and digits > _FLOAT_DIGITS:
        return bool(one == other)
    return bool(abs(sympy.N(one - other, _DIGITS)) <= abs(sympy.N(one, _DIGITS)) / 10**digits)


def _number(expression: Any) -> Any:
    """The value of a finite number, or of the `x = 5` that gives one. Otherwise None."""
    if isinstance(expression, sympy.Eq) and isinstance(expression.lhs, sympy.Symbol):
        expression = expression.rhs
    if not (isinstance(expression, sympy.Expr) and expression.is_number):
        return None
    value = _exact(expression).doit()
    return value if value.is_finite and not _is_zero_in_disguise(value) else None


def _is_zero_in_disguise(value: Any) -> bool:
    """No digit of such a value can be worked out."""
    return not value.is_Rational and value.is_zero is None


def _exact(expression: Any) -> Any:
    """With each decimal as a fraction."""
    decimals = {each: sympy.Rational(str(each)) for each in expression.atoms(sympy.Float)}
    return expression.xreplace(decimals) if decimals else expression


def _decimal(text: str) -> Decimal | None:
    found = _DECIMAL.fullmatch(text)
    return Decimal(f"{found[1]}e{found[2] or 0}") if found else None


@lru_cache(maxsize=256)
def _parsed(text: str) -> Any:
    """None if it is not mathematics as a whole. math-verify's own reader would lower its case, or read a part."""
    if _INTEGER.fullmatch(text):
        return sympy.Integer(int(text))
    text = _REPEATING.sub(_as_fraction, text)
    text = _RESERVED.sub(lambda found: _STAND_INS.get(found[0], found[0]), text)
    try:
        parsed = latex2sympy(
            text,
            is_real=not should_treat_as_complex(text),
            normalization_config=_MEND_LATEX,
            conversion_config=_KEEP_CASE,
        )
        imaginary = {symbol: sympy.I for symbol in parsed.free_symbols if str(symbol) == "i"}
        return parsed.xreplace(imaginary) if imaginary else parsed
    except Exception:  # neither raises a narrower kind
        return None


def _as_fraction(repeating: re.Match[str]) -> str:
    """For a repeating decimal."""
    whole, once, again = repeating.groups()
    numerator = int(whole + once + again) - int(whole + once)
    denominator = "9" * len(again) + "0" * len(once)
    return rf"\frac{{{numerator}}}{{{denominator}}}"
