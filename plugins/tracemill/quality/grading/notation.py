"""Turn a mathematical answer, however it is written, into LaTeX that math-verify reads as it was meant."""

import re
import unicodedata
from dataclasses import dataclass, replace
from decimal import Decimal

_LONGEST = 600  # characters

NUMBER_WORDS = {
    word: str(number)
    for number, word in enumerate(
        "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "  # noqa: SIM905
        "seventeen eighteen nineteen twenty".split()
    )
}
FUNCTIONS = r"sqrt|pi|(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|ln|log|exp"
# Each word's power of ten.
SCALES = {"hundred": 2, "thousand": 3, "k": 3, "万": 4, "million": 6, "亿": 8, "billion": 9, "trillion": 12}
# Each unit's usual name, and then its others.
_UNITS = (
    "m meter metre", "cm centimeter centimetre", "mm millimeter millimetre", "km kilometer kilometre", "g gram",
    "kg kilogram", "mg milligram", "s sec second", "min minute", "h hr hour", "ft foot feet", "in inch inche",
    "mi mile", "yd yard", "lb pound", "oz ounce", "L l liter litre", "mL ml milliliter millilitre", "deg degree",
    "N newton", "J joule", "W watt", "V volt", "K kelvin", "Hz hertz",
)  # fmt: skip
_UNIT_OF = {name: names.split()[0] for names in _UNITS for name in names.split()}
_SYMBOLS = str.maketrans(
    {
        **dict.fromkeys("−–‐‑", "-"),
        **dict.fromkeys("€£¥₹₤₩₽₺₱", ""),
        "×": r"\times ",
        "·": r"\cdot ",
        "⋅": r"\cdot ",
        "÷": r"\div ",
        "⁄": "/",
        "±": r"\pm ",
        "≈": r"\approx ",
        "π": r"\pi ",
        "θ": r"\theta ",
        "γ": r"\gamma ",
        "∞": r"\infty ",
        "≤": r"\le ",
        "≥": r"\ge ",
        "≠": r"\ne ",
        "∪": r"\cup ",
        "°": r"^\circ",
        "√": r"\sqrt ",
        "∈": r"\in ",
    }
)
# They are applied in this order.
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        # Delimiters, sizes, spacing and the punctuation around the answer
        (r"\\\$|\$|(?<!\\)\\[()\[\]]|`|\\(?:left|right|[Bb]igg?[lr]?|displaystyle|rm|bf)(?![a-zA-Z])|\\!", ""),
        (r"(?<!\\)\\[,;: ]|\\q?quad|~", " "),
        (r"\s+", " "),
        (r"^[ *]+|[ *.。,;]+$", ""),
        (r"\\(?:text)?color\{\w+\}", ""),
        # Quotes, and a box's second pair of braces
        (r"""^\\?"([^"]*?)\\?"$""", r"\1"),
        (r"^\{ ?((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*?) ?\}$", r"\1"),
        # Python's power
        (r"\*\*", "^"),
        # Fonts
        (r"\\(?:mathbf|boldsymbol|bm|vec|underline)\{([^{}]*)\}|\\(?:mathrm|text)\{ ?([eid]|[-\d.,/: ]+)\}", r"\1\2"),
        (r"\\(?:text|textbf|textrm|textit|textnormal|mathrm|mathit|mbox) ?\{", r"\\text{"),
        (r"^\\text\{([^{}]*)\}$", r"\1"),
        (r"(?<=_\{)\\text\{(\w+)\}|\\text\{ ?([a-zA-Z])\}(?= ?=)", r"\1\2"),
        (r"\\var(epsilon|phi|theta)", r"\\\1"),
        (r"\\varnothing|∅|(?i:^no solutions?(?: ?: ?\\(?:oslash|emptyset|varnothing))?$)", r"\\emptyset"),
        # An option's letter, and words that lead in to the value
        (r"^\\text\{ ?(\(?[A-J][).]) ?\} ?", r"\1 "),
        (r"^\\text\{[a-zA-Z ]+(?:\} ?=|(?:[=:]| is) ?\})|(?i:^(?:the )?solution(?: is:?|:)) ?", ""),
        # A leading "about" or "="
        (r"(?i)^ ?(?:approximately|about|approx\.|roughly|exactly|\\approx|=) ?", ""),
        # A currency's code, which is no product of variables
        (r"^(-?)(?:USD?|EUR|GBP|CHF|JPY|CNY|RMB|INR|CAD|AUD|NZD|HKD|SGD|KRW|BRL|MXN|ZAR|SEK|Rs\.?) ?(?=-?\d)", r"\1"),
        (r"\\[dtc]frac", r"\\frac"),
        # {,} between thousands, or else as a decimal comma
        (r"(?<=\d)\{,\}(?=\d{3}(?!\d))", ","),
        (r"(?<=\d)\{,\}", "."),
        # Powers, as in 4.5e33, 3 x 10^8 and x^12
        (r"(?<![\w.])(\d+(?:\.\d*)?|\.\d+)[eE]\+?(-?\d+)(?![\w.])", r"\1\\times10^{\2}"),
        (r"(?<=\d) ?[x*] ?10\^", r"\\times10^"),
        (r"\^(-?\d+(?:\.\d+)?)", r"^{\1}"),
        # .5 and 1./2
        (r"(?<![\d.])\.(?=\d)", "0."),
        (r"(?<=\d)\.(?=/)", ""),
        # Functions, Greek letters and infinity in plain text
        (rf"(?<![\\a-zA-Z])({FUNCTIONS}|alpha|beta|theta|lambda|sigma|omega)(?![a-zA-Z])", r"\\\1"),
        (r"\\sqrt ?\(((?:[^()]|\([^()]*\))*)\)", r"\\sqrt{\1}"),
        (r"\\sqrt ?(\d+(?:\.\d+)?)", r"\\sqrt{\1}"),
        (r"\\log(2|10)\(", r"\\log_{\1}("),
        (r"(?i)(?<![\\a-z])inf(?:inity)?\b|^infinite(?:ly many)?$", r"\\infty"),
        # A mixed number, as in 1 1/2
        (r"(?<![\w.}/^])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
        # A fraction of something, as in 1/2 x
        (r"(?<![\w.}/^])(\d+)/(\d+) (?=[a-z]\b|\\(?:pi|sqrt|ln|log|sin|cos))", r"\\frac{\1}{\2} "),
        # Arbitrary constants
        (r"(?<=\+) ?C$", "c"),
        (r"(?<![a-zA-Z])C(?=_\{?\d)", "c"),
        # Arithmetic that leads to a number
        (r"^(?:(?:[-+*/^\d. (){}]|,(?=\d{3})|\\times|\\cdot|\\div|\\frac)+=)+ ?(?=-?\d[^=]*$)", ""),
        # "and" or "or" between the items of a list
        (r",? ?(?:\\text\{ ?(?:and|or) ?\}|(?<= )(?:and|or)(?= )) ?(?=[-\d(\\\[]|[a-zA-Z]\b)", ", "),
        # Per cent and degrees
        (r"(?i) ?(?:\\text\{ ?(?:per ?cent|\\?%) ?\}|per ?cent\b|\\?%)", "%"),
        (r" ?\^ ?(?:\\circ|\{ ?\\circ ?\}) ?(?:[CF]\b|\\text\{ ?[CF]\})?(?=$|[,) ])|\\degree", " deg"),
        (r" deg(?=[,)]| ?[-+])", ""),
        # A vector in angle brackets, and a set that an inequality describes
        (r"^\\langle(.*)\\rangle$", r"(\1)"),
        (r"^\\\{ ?[a-z] ?(?:\||:|\\mid) ?([^,|]*(?:[<>]|\\[lg]e)[^,|]*)\\\}$", r"\1"),
        # Inequalities
        (r"<=", r"\\le "),
        (r">=", r"\\ge "),
    )
]
# A number with its thousands set apart, as in 1,250 and 1 250.
_GROUPED = re.compile(r"(?<![\d.,])[1-9]\d{0,2}([, ])\d{3}(?:\1\d{3})*(?!\d|,\d)")
# The same where a comma begins the decimals, as in 1.234,5 and 1 234,5; or with several points, as in 1.250.000.
_GROUPED_ABROAD = re.compile(r"-?[1-9]\d{0,2}(?:([. ])\d{3}(?:\1\d{3})*,\d+|(?:\.\d{3}){2,})")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
# A unit at the end of an answer is in \text{}, in brackets, or plain.
_TEXT = r"\\text\{(?:\^\{-?\d\}|[^{}\d])*+\}"
_TEXT_UNIT = re.compile(rf"(?:{_TEXT}|\\Omega|\\mu)(?:{_TEXT}|\^\{{-?\d\}}|\\cdot|\\Omega|[ /]|-(?=\\text))*+$")
_BRACKETED_UNIT = re.compile(r" [(\[]((?:[^\W\d]{2}|[msghlLNJWVK][/)\]])[^()\[\]\d+=]*(?:\^\{-?\d\})?)[)\]]?$")
_PLAIN_UNIT = re.compile(
    r"(?:(?<=[\d})%]) (?=[^\W\d_]{2}|[msghlLNJWVK](?:$|[/^]))"
    r"|(?<=\d)(?=(?:[ckm]m|[km]g|m[lL]|ft|mph|st|nd|rd|th|k)\b|[\u3040-\ud7af])"
    r"|(?<=\d)(?=/[a-z]{3})|(?<=\\pi) (?=[a-z]{2}))((?:[^\W\d_]|[ /.'’\-]|\^\{-?\d\})++)$"
)
# Words after a number that are no unit, as in "3 or more" and "2 dozen".
_CHANGES_THE_VALUE = re.compile(
    r"\b(?:or|not|least|most|than|plus|minus|squared|cubed|factorial|half|halves|thirds?|quarters? of|fourths?|fifths?|"
    rf"tenths?|hundredths?|dozen|root|times [a-z]|{'|'.join(NUMBER_WORDS)})\b"
)
# A word of English, rather than a product of variables.
_PROSE = re.compile(
    r"(?<![\\a-zA-Z])(?:[A-Za-z][a-z]{3,}|[A-Za-z][a-z]{1,2}(?=:? \w)|the|is|are|of|to|not|for|per|if|all|no|and|or)"
    r"(?![a-zA-Z])"
)
# LaTeX in which words are no prose.
_ENVIRONMENT = re.compile(r"\\(?:begin|end|operatorname)\{\w*\}|_\{(?:\\text\{\w*\}|\w*)\}")
_WORDS = re.compile(r"[^\W\d_]{2,}(?:[ \-'][^\W\d_]+){0,3}")
_DATE_OR_RANGE = re.compile(r"\d+-\d+(?:-\d+)?|\d+/\d+/\d+")  # which are no sums or fractions
_RATE_TWICE = re.compile(r"(-?\d+(?:\.\d+)?), (-?\d+(?:\.\d+)?)%")  # from "0.25 or 25%"
_OPTION = re.compile(r"\(([a-e])\)|\(?([A-J])\)?|\(?([A-J])[).] (?![+*/=(])(.+)")
# Other meanings that a value may have. Each is a pattern, and what it would then stand for.
_DOUBTS = [
    (re.compile(pattern), meaning)
    for pattern, meaning in (
        # Letters after a number may be a unit
        (r"(?<=[\d}]) ?(?:(?:[pnmckMG]|\\mu ?)?(?:[msgACFHJKLNTVWΩ]|Hz|Pa|eV|\\Omega)|[hl])$", ""),
        (r"^\\emptyset$", "0"),
        (r" ?= ?0$", ""),  # an equation may stand for its polynomial
        (r" ?\\pmod ?\{?\d+\}?$", ""),
        (r"\\log(?!_)", r"\\ln"),
        (r"(?<![\w.}/^])(\d+)/(\d+)(?=[a-z\\(])", r"\\frac{\1}{\2}"),
        # Brackets may hold a plain list, and letters may be several options
        (r"^[(\[](.*,.*)[)\]]$", r"\1"),
        (r"^[A-J]{2,}$", lambda letters: ", ".join(letters[0])),
    )
]
_CLOCK = re.compile(r"(\d\d?):([0-5]\d(?::[0-5]\d)?) ?(?:\\text\{ ?)?(?:([ap])\.? ?m\.?)?\}?", re.I)


@dataclass(frozen=True)
class Clock:
    hour: int
    rest: str  # the minutes, and perhaps the seconds
    half: str  # "a" for a.m., "p" for p.m., or empty


@dataclass(frozen=True)
class Written:
    """One answer. It has words, or values, or neither if it can't be read."""

    text: str = ""
    words: str = ""
    values: tuple[str, ...] = ()  # each way to read it
    doubtful: tuple[str, ...] = ()  # the 3 of "3 million" or of "3g", which only the question could confirm
    unit: str = ""
    scale: str = ""  # the "million" of "3 million"
    clock: Clock | None = None  # 4:30 is a ratio too
    option: str = ""  # the letter that it is, or that stands before its value

    @property
    def is_only_an_option(self) -> bool:
        return bool(self.option) and self.values == (self.option,)


def read(answer: str) -> Written:
    if len(answer) > _LONGEST:
        return Written()
    text = _as_latex(answer)
    text = NUMBER_WORDS.get(text.lower(), text)
    if option := _OPTION.fullmatch(text):
        letter = (option[1] or option[2] or option[3]).upper()
        return replace(read(option[4]), option=letter) if option[4] else Written(text, values=(letter,), option=letter)
    if clock := _CLOCK.fullmatch(text):
        time = Clock(hour=int(clock[1]), rest=clock[2], half=(clock[3] or "").lower())
        return Written(text, values=(f"{clock[1]}:{clock[2]}",), clock=time)
    if _WORDS.fullmatch(text) and (_PROSE.search(text) or text.lower() in ("yes", "no", "true", "false", "odd")):
        return Written(text, words=text.casefold())
    if _DATE_OR_RANGE.fullmatch(text):
        return Written(text, words=text)
    if (rate := _RATE_TWICE.fullmatch(text)) and Decimal(rate[1]).scaleb(2) == Decimal(rate[2]):
        return read(f"{rate[2]}%")
    value, unit = _without_unit(text)
    if not value or _CHANGES_THE_VALUE.search(unit) or _is_prose(value):
        return Written(text)
    values = _readings(value)
    is_sentence = has_variables(value) and len(unit) > 1 and _usual_name(unit) not in _UNIT_OF  # "f(2) is hard"
    if not values or is_sentence:
        return Written(text)
    if len(unit) == 1 and unit.isalpha() and not _is_prose(text):  # the m of "2 m" may be a variable
        values += (text,)
    scale = unit.partition(" ")[0].removesuffix("s")
    if power := SCALES.get(scale):
        scaled = rf"({values[0]})\times10^{{{power}}}"
        return Written(text, values=(scaled, *values[1:]), doubtful=values[:1], scale=scale)
    doubtful = tuple(pattern.sub(meaning, values[0]) for pattern, meaning in _DOUBTS if pattern.search(values[0]))
    return Written(text, values=values, doubtful=doubtful, unit=_usual_name(unit))


def has_variables(value: str) -> bool:
    """Apart from the name before an equals sign."""
    return bool(re.search(r"[a-zA-Z]", re.sub(r"\\[a-zA-Z]+", "", value.rpartition("=")[2])))


def _as_latex(text: str) -> str:
    text = re.sub(r"[⁰¹²³⁴-⁹⁻]+", lambda raised: f"^{{{raised[0]}}}", text)
    text = re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text)
    text = unicodedata.normalize("NFKC", text).translate(_SYMBOLS)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip()


def _without_unit(text: str) -> tuple[str, str]:
    """The value, and its unit."""
    units = []
    for pattern in (_BRACKETED_UNIT, _TEXT_UNIT, _PLAIN_UNIT):
        found = pattern.search(text)
        if not found:
            continue
        before = text[: found.start()].strip()
        may_be_a_variable = pattern is _TEXT_UNIT and "\\text" not in found[0]  # \Omega or \mu alone
        follows_a_number = re.search(r"(?:[\d})%]|\\pi)$", before)
        follows_a_formula = pattern is _TEXT_UNIT and re.search(r"[\d}] ?[a-z]$", before)  # as in \sin 4 t \text{ cm}
        if (follows_a_number or follows_a_formula) and not may_be_a_variable:
            units.append(re.sub(r"\\text|[{}()\[\]]", "", found[0]).strip())
            text = before
    if text.endswith("%"):
        return text[:-1], "%"
    return text, " ".join(reversed(units))


def _usual_name(unit: str) -> str:
    names = (word.lower().removesuffix("s") if len(word) > 2 else word for word in unit.split())
    return " ".join(_UNIT_OF.get(name, name) for name in names)


def _is_prose(value: str) -> bool:
    value = _ENVIRONMENT.sub("", value)
    return bool(
        _PROSE.search(value)
        or re.search(r"\\text|[^\W\x00-\x7fα-ωΑ-Ω]|[?\"]|\.\.\.|\\[lc]?dots|(?<!_)\d \d{1,2}\b", _ungrouped(value))
    )


def _ungrouped(value: str) -> str:
    return _GROUPED.sub(lambda number: number[0].replace(number[1], ""), value)


def _readings(value: str) -> tuple[str, ...]:
    """The ways to read a value. A comma may part thousands, decimals or a list's items. An estimate counts too."""
    if "\\approx" in value:
        sides = [side.strip() for side in value.split("\\approx")]
        return tuple(_ungrouped(side) for side in sides if re.search(r"\d", side))
    is_bracketed = value.startswith(("(", "[", "\\{")) and ", " not in value
    if is_bracketed:
        return (value,)
    items = value.split(",")
    may_be_a_list = len(set(items)) == len(items) and not re.search(r",0\d", value)
    as_list = (", ".join(items),) if may_be_a_list else ()
    if grouped := _GROUPED_ABROAD.fullmatch(value):
        number = re.sub("[. ]", "", value).replace(",", ".")
        return (number, *as_list) if grouped[1] == "." and value.count(".") == 1 else (number,)
    if _DECIMAL_COMMA.fullmatch(value) and _ungrouped(value) == value:
        return value.replace(",", "."), *as_list
    if re.fullmatch(r"\d+(?: ?: ?\d+){2,}", value):  # which would be read as one division after another
        first, *others = value.split(":")
        ratios = ", ".join(f"{other}/{first}" for other in others)
        return (f"(1, {ratios})",)
    if len(items) > 1 and _GROUPED.fullmatch(value):
        return _ungrouped(value), *as_list
    return (_ungrouped(value).replace("%", r"\%"),)
