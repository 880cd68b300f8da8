"""Whether two numbers or formulas in LaTeX have the same value: True, False, or None where that can't be told."""

import re
import sys
from collections.abc import Iterable
from decimal import Context, Decimal
from itertools import product
from typing import Any

import sympy
from math_verify import verify

from tracemill.quality.grading import formulas
from tracemill.quality.grading.latex import INTEGER, parsed

_NEVER = 86_400  # seconds; given no limit at all, math-verify warns
_DIGITS = 60  # to which values are worked out
_ENOUGH_DIGITS = 6  # a decimal with so many stands for the exact value that rounds to it
_ROUGH_DIGITS = 3  # so many are right in a result that was worked out with rounded values, such as 3.14
_FLOAT_DIGITS = 15  # any further ones are a float's noise
_USUAL_PLACES = (-2, -3, -4)  # the powers of ten to which references are rounded
_DECIMAL = re.compile(r"(?:[^=]*= ?)?(-?\d+\.\d+)(?: ?\\(?:times|cdot) ?10\^\{(-?\d{1,3})\})?")
_BASE = re.compile(r"\d_\{?(\d+)\}?$")


def any_true(results: Iterable[bool | None]) -> bool | None:
    """True if any result is true, and False only if all are false."""
    overall: bool | None = False
    for result in results:
        if result:
            return True
        if result is None:
            overall = None
    return overall


def same_values(right: Iterable[str], given: Iterable[str]) -> bool | None:
    return any_true(same_value(*pair) for pair in product(right, given))


def same_value(right_text: str, given_text: str) -> bool | None:
    if INTEGER.fullmatch(right_text) and INTEGER.fullmatch(given_text):
        return int(right_text) == int(given_text)
    right = parsed(right_text)
    given = parsed(given_text)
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


def as_decimal(text: str) -> Decimal | None:
    """The value of a real number, within a float's range and precision. None for anything else."""
    try:
        value = _number(parsed(text))
        if value is None or not value.is_real:
            return None
        number = Decimal(str(sympy.N(value, _FLOAT_DIGITS)))
    except Exception:  # sympy raises all kinds
        return None
    return number if abs(number.adjusted()) <= sys.float_info.max_10_exp else None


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
    if right_decimal and given_decimal and _is_given_to_more_places(right_decimal, given_decimal):
        return True
    right_is_rounded = _is_rounded(right_decimal, given_number, is_exact=given_decimal is None)
    given_is_rounded = _is_rounded(given_decimal, right_number, is_exact=right_decimal is None)
    return any_true([right_is_rounded, given_is_rounded])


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


def _is_given_to_more_places(right: Decimal, given: Decimal) -> bool:
    """As 0.1541 is for 0.154. The reference has to look rounded: 12.5 and 70.06652 may well be exact."""
    right = right.normalize(Context(prec=_FLOAT_DIGITS))
    _, digits, exponent = right.as_tuple()
    if exponent not in _USUAL_PLACES or len(digits) < _ROUGH_DIGITS:
        return False
    return abs(given - right) <= Decimal("0.5").scaleb(int(exponent))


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
        may_be_rough = is_to_a_whole_number or not is_exact or not value.is_Rational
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
