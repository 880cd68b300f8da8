"""Find the mathematical answer in a reply or in a worked solution. Where it can't be told, there is none."""

import re

from tracemill.quality.grading import notation
from tracemill.quality.grading.marks import (
    CONCLUDING,
    DENIAL,
    OPENING_TRUTH,
    Mark,
    boxes_in,
    closing_sentence,
    conclusion_after,
    first_sentence,
    marks_in,
)
from tracemill.quality.grading.notation import Written
from tracemill.quality.grading.references import unwrapped_answers_of

# What data sets and models write where they have no answer.
_PLACEHOLDER = re.compile(
    r"n/?a|n\.a|nan|null|unknown|tbd|todo|missing|proof|notfound|not found|no answer|\W*|_+", re.I
)
_BETWEEN_BOXES = re.compile(r"(?:[\s,;$]|\\[()\[\], ]|\\q?quad|\\text|[{}]|and|or|\b[a-z](?:_\d)? ?=)*+")
# Where an answer ends, and the reason for it begins.
_REASON = re.compile(r",? (?:because|since|which|as|so|but|not|rather than|\(?rounded)\b|; | [-–—] [A-Za-z]{3}")
_FORMULA = r"\$\$[^$]++\$\$|\$[^$\s][^$]*+(?<!\s)\$(?!\d)|\\\(.{1,400}?\\\)|\\\[.{1,400}?\\\]"
# A sentence is cut into tokens: a whole formula, a run of Chinese, Japanese or Korean, or what stands between spaces.
_TOKEN = re.compile(rf"(?:{_FORMULA})%?|[\u3000-\ud7af，：]++|[^\s\u3000-\ud7af，：]++")
_WORD = re.compile(rf"[(\"“*]*+(?!(?:{notation.FUNCTIONS})\b)(?:[^\W\d_][^\W\d_'’.\-/]*+['’.\-/]?)++[)\"”*,.:;!]*+")
# Words after which a number is not the answer itself, as in "at least 3".
_BOUND = re.compile(
    r"\b(?:than|between|least|most|negative|minus|(?:root|power) of|half|twice|over|under|(?:divided|multiplied) by) $",
    re.I,
)
# A number that only names something, as in "Step 3" and "in 2017".
_NAMING = ("step", "thought", "exhibit", "table", "figure", "equation", "part", "case", "question", "section", "year")
_YEAR = re.compile(r"(?:in|from|for|since|during) (?:19|20)\d\d(?![\d%]|[.,]\d)")
# The end of a sentence that has not been broken off.
_FINISHED = re.compile(r"(?:[.!。*]|(?<! )\$|\\[\])]|(?:=|:|is) ?\$?-?\d[\d,.]{0,30}(?<!,)(?: [a-z]{1,20})?)$")
_AMOUNT_OF = re.compile(r"(\S+ [a-z]+) (?:in|for|on|after|per|each|a)\b")  # the "5 apples" of "5 apples for 2 days"
_FEW_WORDS = 6
_LOOKED_AT = 600  # characters of a sentence


def of_reference(reference: str) -> list[str]:
    """Each right answer's own text, without the working that leads to it."""
    return [_of_solution(answer.strip()) for answer in unwrapped_answers_of(reference)]


def is_placeholder(answer: Written) -> bool:
    return bool(_PLACEHOLDER.fullmatch(answer.text))


def of_reply(reply: str, right: Written) -> list[Written]:
    """The reply's answer, and any other that it states afterwards. `right` says only which kind to look for."""
    marks = marks_in(reply)
    firm = [mark for mark in marks if mark.kind != "statement"]
    if firm:
        later = [mark for mark in marks if mark.start >= firm[-1].end]
        answer = _marked(firm[-1], reply, right)
        if later:
            restated = _marked(later[-1], reply, right)
        else:
            restated = _closing_value(conclusion_after(firm[-1], reply), right)
        return [answer, restated] if restated.values else [answer]
    if marks:
        return [_marked(marks[-1], reply, right)]
    whole = notation.read(reply)
    is_one_word = whole.words and " " not in whole.words
    if "\n" not in reply.strip() and (whole.values or is_one_word):
        return [whole]
    if right.words:
        return [_opening_truth(reply)]
    return [_closing_value(closing_sentence(reply), right)]


def _opening_truth(text: str) -> Written:
    truth = OPENING_TRUTH.match(text)
    return notation.read(truth[1] if truth else "")


def _closing_value(sentence: str, right: Written) -> Written:
    """The value in an unmarked sentence, unless that may be a step of the working, or put a formula into words."""
    is_finished = _FINISHED.search(sentence) or (len(sentence.split()) <= _FEW_WORDS and "=" not in sentence)
    if not is_finished or sentence.startswith(("Let", "For ", "If ", "First")) or sentence.endswith((",", ":")):
        return Written()
    given = _only_value(sentence)
    return given if _has_variables(given) == _has_variables(right) else Written()


def _has_variables(answer: Written) -> bool:
    return bool(answer.values) and not answer.is_only_an_option and notation.has_variables(answer.values[0])


def _of_solution(text: str) -> str:
    """The answer of a reference, which may be a worked solution."""
    _, hashes, after_hashes = text.rpartition("####")
    if hashes and not boxes_in(after_hashes):
        return after_hashes.strip()
    if boxes := boxes_in(text):
        return _boxed(boxes, text)
    marks = marks_in(text)
    if marks and text.endswith(marks[-1].text):
        return marks[-1].text
    if truth := OPENING_TRUTH.match(text):
        return text if OPENING_TRUTH.search(text[truth.end() :] + ".") else truth[1]  # "Yes, no" is two answers
    sentence = closing_sentence(text)
    if CONCLUDING.match(sentence) and (concluded := _only_value(sentence)).values:
        return concluded.text
    return text


def _boxed(boxes: list[Mark], text: str) -> str:
    """The last box. Boxes that stand side by side are one list."""
    row = [boxes[-1]]
    for box in reversed(boxes[:-1]):
        if not _BETWEEN_BOXES.fullmatch(text, box.end, row[0].start):
            break
        row.insert(0, box)
    return ", ".join(dict.fromkeys(box.text for box in row))


def _marked(mark: Mark, reply: str, right: Written) -> Written:
    """The answer that a mark holds."""
    if mark.kind == "box":
        return notation.read(_boxed(boxes_in(reply), reply))
    if boxes := boxes_in(mark.text):
        return notation.read(_boxed(boxes, mark.text))
    sentence = mark.text if mark.kind == "field" else first_sentence(mark.text)
    if right.words and OPENING_TRUTH.match(sentence):
        return _opening_truth(sentence)
    for text in (sentence, _REASON.split(sentence, maxsplit=1)[0]):
        answer = notation.read(text)
        if answer.values or (answer.words and right.words):
            return answer
    if right.words:
        return Written()
    if mark.kind == "hashes" and (amount := _AMOUNT_OF.match(sentence)):
        return notation.read(amount[1])
    return _only_value(sentence)


def _only_value(sentence: str) -> Written:
    """The one number or formula of a sentence. Of several, one in bold counts."""
    if len(sentence) > _LOOKED_AT or DENIAL.search(sentence):
        return Written()
    bold = [text for text in re.findall(r"\*\*([^*]++)\*\*", sentence) if re.search(r"\d", text)]
    found = _values(bold[0] if len(bold) == 1 else sentence.replace("**", ""))
    return found[0] if len({each.values for each in found}) == 1 else Written()


def _values(sentence: str) -> list[Written]:
    """Each stretch between words that holds a digit, with the word after it, which may be its unit.

    A stray number, or a number in words, gives a value that can't be read. So the sentence then has no answer.
    """
    values: list[Written] = []
    stretch: list[re.Match[str]] = []
    for token in (*_TOKEN.finditer(sentence), None):  # None ends the last stretch
        if token and not _is_word(token[0]):
            stretch.append(token)
            continue
        text = sentence[stretch[0].start() : stretch[-1].end()] if stretch else ""
        word = token[0].strip(",.:;!。，") if token else ""
        if re.search(r"\d|\\[a-z]", text):
            is_stray = _is_stray(text, before=sentence[: stretch[0].start()])
            unit = "" if text.endswith((",", ".", ":")) or len(word) < 2 else word
            values.append(Written() if is_stray else notation.read(f"{text} {unit}"))
        if word.lower() in notation.NUMBER_WORDS and word.lower() != "one":
            values.append(Written())
        stretch = []
    return values


def _is_stray(value: str, before: str) -> bool:
    """Whether the words before a value make it a bound, a label or a year."""
    word = before.rstrip().rpartition(" ")[2].strip("(*").lower()
    return bool(_BOUND.search(before) or (word in _NAMING and value[0].isdigit()) or _YEAR.match(f"{word} {value}"))


def _is_word(token: str) -> bool:
    """A letter alone is a variable, unless it is a word of English or a label such as "A:"."""
    if len(token) == 1 and token.isascii():
        return token in "aAI"
    return bool(_WORD.fullmatch(token) or re.match(r"[\u3000-\ud7af，：]", token))
