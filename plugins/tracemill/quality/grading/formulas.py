"""Whether two parsed answers, which math-verify could not show to be equal, are known to differ."""

import re
from typing import Any

import sympy
from sympy.core.function import AppliedUndef

_POINTS = (2, 3, 6)  # the first variable's values; each further variable is larger
_TOLERANCE = sympy.Rational(1, 10**20)  # relative
_ARBITRARY = re.compile(r"c_\{?\d\}?")  # a constant in the general solution of a differential equation


def surely_differ(right: Any, given: Any) -> bool:
    if isinstance(right, sympy.MatrixBase) != isinstance(given, sympy.MatrixBase):  # a list may be the same vector
        return False
    if _lists_inequalities(right) or _lists_inequalities(given):  # each comma may be "and" or "or"
        return False
    if not any(isinstance(_without_name(each), sympy.Eq) for each in (right, given)):
        right = _without_name(right)
        given = _without_name(given)
    right_names = _names(right)
    given_names = _names(given)
    if not right_names or not given_names:
        is_only_a_name = isinstance(right, sympy.Symbol) or isinstance(given, sympy.Symbol)
        return bool(right != given) and not is_only_a_name
    if right_names != given_names:  # only the question relates n to k, or g to 9.8
        return _in_lower_case(right_names) == _in_lower_case(given_names)
    if any(_ARBITRARY.fullmatch(name) for name in right_names):
        return False
    if isinstance(right, sympy.Expr) and isinstance(given, sympy.Expr) and not right.is_Matrix:
        return _differ_somewhere(right, given)
    return True


def differ_in_case(right: Any, given: Any) -> bool:
    """math-verify ignores the case of a name such as `v_A`."""
    return _names(right) != _names(given) and _in_lower_case(_names(right)) == _in_lower_case(_names(given))


def _names(expression: Any) -> set[str]:
    return {str(symbol) for symbol in expression.free_symbols}


def _in_lower_case(names: set[str]) -> set[str]:
    return {name.lower() for name in names}


def _lists_inequalities(answer: Any) -> bool:
    if not isinstance(answer, sympy.FiniteSet | sympy.Tuple):
        return False
    return any(not isinstance(relation, sympy.Eq) for relation in answer.atoms(sympy.Rel))


def _without_name(answer: Any) -> Any:
    """The 2x of `y = 2x`, `f(x) = 2x` or `dy/dx = 2x`."""
    if isinstance(answer, sympy.Eq) and isinstance(answer.lhs, sympy.Symbol | AppliedUndef | sympy.Derivative):
        return answer.rhs
    return answer


def _differ_somewhere(right: Any, given: Any) -> bool:
    """At positive whole numbers, to which a question may confine its variables. A `+ c` takes up any constant."""
    symbols = right.free_symbols | given.free_symbols
    names = sorted(_names(right))
    has_a_constant = right.is_Add and any(str(term) == "c" for term in right.args)
    offset = None if has_a_constant else 0
    for start in _POINTS:
        point = {symbol: start + names.index(str(symbol)) * (start + 1) for symbol in symbols}
        one = right.subs(point).doit().evalf(40)
        other = given.subs(point).doit().evalf(40)
        if not (one.is_number and other.is_number):  # it has a function that is not defined, as in f(x) + 1
            return True
        if not (one.is_finite and other.is_finite):
            continue
        if offset is None:
            offset = one - other
        if abs(one - other - offset) > (abs(one) + abs(other)) * _TOLERANCE:
            return True
    return False
