"""The graders `exact` and `verbatim`: whether a reply's answer is the reference's text."""

import re
import unicodedata
from collections.abc import Callable

from tracemill.quality.grading.marks import (
    DENIAL,
    OPENING_TRUTH,
    Mark,
    boxes_in,
    closing_line,
    first_sentence,
    marks_in,
)
from tracemill.quality.grading.references import answers_of, quoted_items

_QUOTES = (('"', '"'), ("'", "'"), ("“", "”"), ("‘", "’"), ("「", "」"))
_MARKUP = (("**", "**"), ("*", "*"), ("`", "`"), ("$", "$"), ("\\(", "\\)"), ("\\[", "\\]"))
_COMMAND = re.compile(r"\\(?:text|textbf|texttt|mathrm|mathbf|boxed)\{(.*)\}", re.S)
_FENCE = re.compile(r"```(?:\w*+\n)?(.*?)\n?```", re.S)
_OPTION_LABEL = re.compile(r"^\(?[A-J][).] ")
_MOST_LAYERS = 8
_BARE_WORDS = 3  # a reply of no more words is an answer as it stands
_TRUTHS = ({"yes", "true"}, {"no", "false"})


def exact(content: str, reference: str) -> float | None:
    return _unless_an_item(_exact, content, reference)


def verbatim(content: str, reference: str) -> float | None:
    return _unless_an_item(_verbatim, content, reference)


def _unless_an_item(grade: Callable[[str, str], float | None], content: str, reference: str) -> float | None:
    """A list of strings that was saved as text may be one answer, or may name several right ones."""
    score = grade(content, reference)
    if score == 0 and any(grade(content, item) for item in quoted_items(reference) if item.strip()):
        return None
    return score


def _exact(content: str, reference: str) -> float | None:
    answers = [_after_the_working(answer) for answer in answers_of(reference)]
    right = {_folded(layer) for answer in (reference, *answers) for layer in _layers(answer)}
    return _score(content, right, lambda text: {_folded(text), _folded(_OPTION_LABEL.sub("", text))})


def _verbatim(content: str, reference: str) -> float | None:
    answers = answers_of(reference)
    right = {reference.strip(), *answers, *(_inside(answer, _QUOTES) for answer in answers)}
    return _score(content, right, lambda text: {text})


def _score(reply: str, right: set[str], forms: Callable[[str], set[str]]) -> float | None:
    """`right` has the right answers, and `forms` gives what is compared with them for a reply's answer."""

    def is_right(text: str) -> bool:
        return any(forms(layer) & right for layer in _layers(text))

    if not reply.strip():
        return None
    marks = marks_in(reply)
    longest = max(1, *(len(answer.split()) for answer in right))
    if marks:
        given = _marked(_deciding(marks), reply, longest)
        candidates = [reply.strip(), *given]
    else:
        given = _unmarked(reply, longest)
        last_line = reply.strip().splitlines()[-1].strip()
        candidates = [reply.strip(), *given, last_line]
    if any(is_right(text) for text in candidates):
        return 1
    if not given or not given[0].strip("_ ") or any(_may_mean(given[0], answer) for answer in right):
        return None
    return 0


def _unmarked(reply: str, longest: int) -> list[str]:
    """The answer of a reply without a mark: a few words alone on its last line. A right one has `longest` at most."""
    if opening := OPENING_TRUTH.match(reply):
        return [opening[1]] if longest == 1 else []
    line = closing_line(reply)
    most = max(longest, _BARE_WORDS) if line == reply.strip() else min(longest, _BARE_WORDS)
    is_remark = line.endswith(("!", ":")) or DENIAL.search(line)
    return [line] if line and len(line.split()) <= most and not is_remark else []


def _deciding(marks: list[Mark]) -> Mark:
    """The last mark, unless that is a remark such as "this answer is the only one" after a box."""
    firm = [mark for mark in marks if mark.kind != "statement"]
    return firm[-1] if firm and len(marks[-1].text.split()) > _BARE_WORDS else marks[-1]


def _marked(mark: Mark, reply: str, longest: int) -> list[str]:
    """The ways to read a marked answer, the fullest first."""
    if mark.kind == "field":
        return [mark.text, *(box.text for box in boxes_in(mark.text)[-1:])]
    if mark.kind == "box":
        return [mark.text]
    sentence = first_sentence(mark.text)
    words = re.findall(r"[^\W\d]{2,}", sentence)
    is_prose = len(words) > longest + _BARE_WORDS or (len(words) > longest and DENIAL.search(sentence))
    if is_prose and not sentence.startswith(("[", "{", "(", '"', "'", "`")):
        return []
    to_the_end = reply[reply.find(mark.text, mark.start) :].strip()
    return [mark.text, sentence, sentence.removesuffix(".").removesuffix("**"), to_the_end]


def _may_mean(given: str, answer: str) -> bool:
    """Whether an answer that is not the reference's text may yet say the same, as "Paris, in France" or "5.0" do."""
    if answer in (*_layers(given.strip()), _layers(given)[-1].replace("\n", "\\n")):  # JSON's padding, or its escapes
        return True
    if given.replace('"', "'") == answer.replace('"', "'"):  # a list of strings, in JSON and in Python
        return True
    if re.fullmatch(r"\(?[A-J]\)?", _layers(given)[-1]) and len(_folded(answer)) > 1:  # the letter of its option
        return True
    given = _folded(_layers(given)[-1])
    answer = _folded(answer)
    if not answer or given == answer:  # they differ in case or spacing, and the grader minds
        return False
    if {given, answer} in _TRUTHS:
        return True
    if (number := _number(given)) is not None and number == _number(answer):
        return True
    around = re.split(rf"(?<![a-z0-9.\-]){re.escape(answer)}(?![a-z0-9]|\.\d)", given, maxsplit=1)
    holds_the_answer = len(around) == 2
    if holds_the_answer and not given.startswith(("[", "{")):
        return bool(re.search(r"[^\W\d]|[$%]", "".join(around)))  # with words or a unit around it
    return bool(re.fullmatch(rf"(?:the|an?) {re.escape(given)}", answer))  # it lacks only an article


def _number(text: str) -> float | None:
    return float(text.replace(",", "")) if re.fullmatch(r"-?(?:0|[1-9][\d,]{0,14})(?:\.\d+)?", text) else None


def _after_the_working(answer: str) -> str:
    """GSM8K's worked solutions end in `#### 72`."""
    return answer.rpartition("\n####")[2].strip()


def _layers(text: str) -> list[str]:
    """The text, and what is left of it as each full stop, markup and pair of quotes around it comes off."""
    layers = [text]
    for _ in range(_MOST_LAYERS):
        if (quoted := _inside(text, _QUOTES)) != text:
            return [*layers, quoted]  # what quotes hold is meant as it is
        inner = _without_markup(text)
        if inner == text and text.endswith((".", "。")):
            inner = text[:-1]
        if inner == text or not inner.strip():
            break
        layers.append(inner)
        text = inner
    return layers


def _without_markup(text: str) -> str:
    """Without the outermost markup that surrounds all of it, if any does."""
    if wrapped := _FENCE.fullmatch(text) or _COMMAND.fullmatch(text):
        return wrapped[1]
    inner = _inside(text, _MARKUP)
    return text if inner == text else inner.strip()


def _inside(text: str, pairs: tuple[tuple[str, str], ...]) -> str:
    for opener, closer in pairs:
        if len(text) >= len(opener + closer) and text.startswith(opener) and text.endswith(closer):
            return text[len(opener) : -len(closer)]
    return text


def _folded(text: str) -> str:
    """Without what `exact` ignores, such as case and spacing. Wide characters become narrow, but 10² is not 102."""
    text = re.sub(r"[\uff01-\uff5e]", lambda wide: unicodedata.normalize("NFKC", wide[0]), text)
    text = " ".join(unicodedata.normalize("NFC", text).casefold().split())
    text = text.translate(str.maketrans('’‘“”"−', "'''''-"))
    text = re.sub(r" ?([^\w\s.]) ?", r"\1", text)
    text = re.sub(r"^\(([a-z])\)$", r"\1", text)
    return text.removesuffix(".") or text
