"""Whether two different numbers may be one amount, on another scale or with another convention for its sign.

It takes words to say so. Without them, -3 is not 3 and 50 is not 5.
"""

import re
from decimal import Decimal
from itertools import combinations

from tracemill.quality.grading import values
from tracemill.quality.grading.notation import SCALES, Written

_CONCLUSION = 400  # characters at a reply's end

_METRIC = r"(?:met(?:er|re)|gram|lit(?:er|re)|second|joule|watt|volt|amp|ohm|farad|hertz|pascal|newton|mole|byte|bit)"
_SYMBOL = r"(?-i:[mgLlsJWVAFNC]|Hz|Pa|eV|mol|Ω)\b"
# The words for each power of ten. Within one table, an amount may also go from one such word to another.
_MULTIPLES = {
    3: r"\bthousands?\b|['’($€£]000s?\b(?!,)|\b000s\b|\d ?k\b|千",
    4: r"万|萬",
    5: r"\blakhs?\b",
    6: r"\bmillions?\b|\b(?:mn|mln|mio)\b|[$€£](?:[\d.,]{1,20} ?)?mm?\b(?!\$)|百万",
    7: r"\bcrores?\b",
    8: r"亿|億",
    9: r"\bbillions?\b|(?<![a-z])bn\b|[$€£][\d.,]{1,20} ?b\b(?!\$)",
    12: r"\btrillions?\b",
}
_RATES = {-2: r"%|\bper ?cent", -3: r"‰|\bper mille\b", -4: r"\bbasis points?\b|(?<![a-z])bps?\b", -6: r"\bppm\b"}
_COINS = {-2: r"\b(?:cents|pence)\b|¢"}
_PREFIXES = {
    -9: rf"\bnano{_METRIC}|\b(?-i:n[msFC])\b",
    -6: rf"\bmicro{_METRIC}|[µμ]{_SYMBOL}",
    -3: rf"\bmilli{_METRIC}|\b(?-i:m){_SYMBOL}",
    -2: rf"\bcenti{_METRIC}|\bcm\b",
    3: rf"\bkilo{_METRIC}|\b(?-i:k){_SYMBOL}",
    6: rf"\bmega{_METRIC}|\b(?-i:M[JW]|MHz|MPa|MeV)\b",
    9: rf"\bgiga{_METRIC}|\b(?-i:G[JW]|GHz|GPa|GeV)\b",
}
# As in "in units of 10^5 J" and "Unit: 10^5 J".
_NAMED_POWER = re.compile(r"\b(?:in|[Uu]nits?(?: of|:)|multiples? of) \W{0,3}10 ?\^ ?\{?-?(\d\d?)")
# Words that may stand in for a minus sign.
_DOWNWARD = re.compile(
    r"\b(?:loss(?! of generality)(?:es)?|los[et]s?|(?:decreas|declin|reduc|depreciat)(?:e[sd]?|ion|tion)|"
    r"drop(?:s|ped)?|falls?|fell|deficit|shortfall|outflows?|paid|payments?|expenses?|expenditures?|owe[sd]?|"
    r"short|unfavou?rable|downwards?|below zero|released|magnitude)\b|亏损|减少|下降",
    re.I,
)
_EITHER_WAY = re.compile(r"(?<!positive )(?<!common )(?<!absolute )\bdifference (?:between|in)\b", re.I)
_IN_BRACKETS = re.compile(r"\((\d[\d.,]*)\)")
_THOUSANDS_POINT = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")


def may_be_one_amount(right: Written, given: Written, *, question: str, reply: str) -> bool:
    """For two answers whose values differ."""
    if not (right.values and given.values) or right.is_only_an_option or given.is_only_an_option:
        return False
    right_number = values.as_decimal(right.values[0])
    given_number = values.as_decimal(given.values[0])
    if not right_number or not given_number:
        return False
    has_other_sign = (right_number < 0) != (given_number < 0)
    if has_other_sign and not _explains_a_sign(given, question, reply):
        return False
    power = round(abs(given_number / right_number).log10())
    if power == 0 and given.scale and not right.scale:  # "654 thousand" is rounded to its own last digit
        in_that_scale = abs(right_number).scaleb(-SCALES[given.scale])
        return values.same_value(_plain(in_that_scale), given.doubtful[0].lstrip("-")) is not False
    if power == 0 and not has_other_sign:
        return False
    if power != 0 and abs(power) not in _powers(right, given, f"{question}\n{reply}"):
        return False
    rescaled = abs(given_number).scaleb(-power)
    return values.same_value(_plain(abs(right_number)), _plain(rescaled)) is not False


def is_on_the_scale_asked_for(given: Written, question: str) -> bool:
    """As "6 million" is, if the question ends with "in millions", or counts in nothing but millions."""
    closing = question[-_CONCLUSION:]
    asked = set(re.findall(r"\bin (?:\S+ )?(thousand|million|billion|trillion)s?\b", closing, re.I))
    if asked:
        return {word.lower() for word in asked} == {given.scale}
    return _named(_MULTIPLES, question) == [SCALES[given.scale]]


def as_a_spreadsheet_means(reference: str) -> str | None:
    """Accounts write -3 as (3), and countries differ in what 1.234 and 1,234 are."""
    if found := _IN_BRACKETS.fullmatch(reference):
        return f"-{found[1]}"
    if _THOUSANDS_POINT.fullmatch(reference):
        return reference.replace(".", "")
    with_a_point = reference.replace(",", ".")
    return with_a_point if _THOUSANDS_POINT.fullmatch(with_a_point) else None


def _explains_a_sign(given: Written, question: str, reply: str) -> bool:
    if _DOWNWARD.search(question) or _EITHER_WAY.search(question):
        return True
    if "-" in given.values[0]:  # then the reply has not put its sign into words
        return False
    return bool(_IN_BRACKETS.match(given.text) or _DOWNWARD.search(reply[-_CONCLUSION:]))


def _powers(right: Written, given: Written, text: str) -> set[int]:
    """The powers of ten by which the text may have scaled an amount. None has, if both answers name their unit."""
    if all(answer.unit or answer.scale for answer in (right, given)):
        return set()
    powers = {int(power) for power in _NAMED_POWER.findall(text)}
    if "." in right.text + given.text:  # a rate may be a fraction or a percentage, with no word of either
        powers.add(2)
    for table in (_MULTIPLES, _RATES, _COINS, _PREFIXES):
        named = _named(table, f"{text}\n{right.text}")
        powers.update(abs(one - other) for one, other in combinations([0, *named], 2))
    return powers


def _named(table: dict[int, str], text: str) -> list[int]:
    return [power for power, words in table.items() if re.search(words, text, re.I)]


def _plain(number: Decimal) -> str:
    return f"{number.normalize():f}"
