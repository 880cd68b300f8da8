"""Parse LaTeX into a sympy expression."""

import re
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from latex2sympy2_extended.math_normalization import NormalizationConfig
from math_verify.grader import should_treat_as_complex

INTEGER = re.compile(r"-?\d{1,600}", re.A)
_KEEP_CASE = ConversionConfig(lowercase_symbols=False)
_MEND_LATEX = NormalizationConfig(basic_latex=True, malformed_operators=True, boxed="none")
_REPEATING = re.compile(r"(\d+)\.(\d*)\\overline\{(\d+)\}")
# The parser takes E for e, a gamma for a function, and a power T for a transpose. Rare letters stand in.
_STAND_INS = {"E": r"\omicron ", "I": r"\varsigma ", "T": r"\upsilon ", r"\Gamma": r"\varpi ", r"\gamma": r"\vartheta "}
_RESERVED = re.compile(r"_\w|_\{[^{}]*\}|\\Gamma\(|\\[a-zA-Z]+|[EIT]")  # but not in a subscript or a command


@lru_cache(maxsize=256)
def parsed(text: str) -> Any:
    """None if it is not mathematics as a whole. math-verify's own reader would lower its case, or read a part."""
    if INTEGER.fullmatch(text):
        return sympy.Integer(int(text))
    text = _REPEATING.sub(_as_fraction, text)
    text = _RESERVED.sub(lambda found: _STAND_INS.get(found[0], found[0]), text)
    try:
        expression = latex2sympy(
            text,
            is_real=not should_treat_as_complex(text),
            normalization_config=_MEND_LATEX,
            conversion_config=_KEEP_CASE,
        )
        imaginary = {symbol: sympy.I for symbol in expression.free_symbols if str(symbol) == "i"}
        return expression.xreplace(imaginary) if imaginary else expression
    except Exception:  # neither raises a narrower kind
        return None


def _as_fraction(repeating: re.Match[str]) -> str:
    """For a repeating decimal."""
    whole, once, again = repeating.groups()
    numerator = int(whole + once + again) - int(whole + once)
    denominator = "9" * len(again) + "0" * len(once)
    return rf"\frac{{{numerator}}}{{{denominator}}}"
