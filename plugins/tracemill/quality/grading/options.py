"""The `choice` graders: which option a reply names."""

import re
import unicodedata
from fractions import Fraction
from string import ascii_uppercase

from tracemill.quality.grading import amounts, notation
from tracemill.quality.grading.marks import (
    DENIAL,
    Mark,
    closing_line,
    closing_sentence,
    conclusion_after,
    first_sentence,
    marks_in,
)
from tracemill.quality.grading.notation import Written
from tracemill.quality.grading.references import unwrapped_answers_of

_LAST_USUAL = "J"  # a bare letter after it is more likely a variable or a unit than an option
_LOOKED_AT = 4000  # characters at each end of a reply that marks nothing

_MARKUP = re.compile(
    r"\\(?:text(?:bf|it|rm)?|math(?:bf|rm|it|sf)|boxed|fbox|bf|left|right)|\\\( ?| ?\\\)|\\[\[\]]|[*`${}\"“”]"
)
# What may stand between a mark and its letter.
_FILLER = re.compile(
    r"(?:[\s:,\-_']|(?:option|choice|letter|the|die|la|opción|opção|"
    r"therefore|thus|clearly|indeed|most|likely)\b|选项)*+",
    re.I,
)
_BRACKETED = re.compile(r"[(\[【「]{1,2} ?([A-Za-z]) ?[)\]】」]")
# A letter may be a word or a variable too, so it has to stand apart.
_BARE = re.compile(
    r"([A-Z])(?=[_'\s]*+$|[).:,;!\]](?![A-Za-z]\.)|[。、]|\s*+\n| [-–—(]|(?<![AI]) \d|"
    r" (?:because|since|as|is|and|or|which|ist)\b|/[A-Z]\b| ?[\u3040-\ud7af]| ?<[/|]?\w+\|?>)|([a-z])[.)]?\s*+$"
)
# A second option straight after the first, as in "A or B", or further on in its sentence.
_ANOTHER = re.compile(
    r"[)\]]? ?(?:,? ?(?:and/or|or|and|oder|und|ou|或|和|&)|[,/、]) ?(?:option |possibly |maybe )?"
    r"(?:\(([A-Z])\)|([A-Z])\b(?! (?!are\b)[a-z])(?!['’]))"
)
_FURTHER_ON = re.compile(r"\b(?:or|and) (?:option )?\(([A-Z])\)|(?<![A-Z]) (?:or|and) ([A-J])[.)] ")
_ALL_OPTIONS = re.compile(r"\(?A[.):] .{1,200}? \(?B[.):] .{1,200}? \(?C[.):] ")  # the question's list, copied
_SEVERAL = re.compile(r"\(?([A-J]{2,}|[A-J](?: [A-J])+)\)?(?=\s*+(?:$|[.。<]))")  # as in "ACD"
_IS_CORRECT = re.compile(
    r"(?:\b(?i:option|choice) \(?|\()([A-Z])\)? is (?:the )?(?:correct|right|best)"
    r"(?: answer| option| choice| one)?\s*+(?:\.|$)"
)
_NO_OPTION = re.compile(
    r"^\W{0,3}(?:none\b|not (?:listed|given|provided))|not (?:among|in) the (?:option|choice)", re.I
)
_SECOND_THOUGHT = re.compile(
    r"\b(?:wait|actually|however|but|no|sorry|mistake|error|wrong|correct(?:ion|ed)?|re-?(?:check|consider|evaluat)\w*|"
    r"instead|final|second thought)\b|不对|等等|但|然而|最终",
    re.I,
)
# A line that begins as an item in a list of options does.
_OPTION_LINE = re.compile(r"^[ \t\-#]*+(?:(?:Option|Choice) )?\(?([A-Z])(?:[).:](?: |$)|[ \t]*+$)", re.M)
# An option that a sentence names, as in "(B)", "option B" or "it is B."
_NAMED = re.compile(
    r"(?<![\w)])\(([A-Z])\)|\b(?i:option|choice|letter) ([A-Z])\b|(?:选项|选) ?([A-Z])(?![A-Za-z])|"
    r"\b(?:is|be|choose|pick|select):? ([A-Z])(?:[.)](?= |$)|$)"
)
_FRACTION = re.compile(r"(-?)\\frac\{(-?\d+)\}\{(\d+)\}")
_RATIONAL = re.compile(r"-?\d+(?:\.\d+|/[1-9]\d*)?")


def score(content: str, reference: str, first: int | None = None, listed: dict[str, str] | None = None) -> float | None:
    """A reply has to name exactly one option, by its letter or by its text.

    `first` is the number of option A, where references are numbers. `listed` has each option's text, by its letter.
    """
    right = right_letters(reference, first)
    if not right:
        return None
    named = _named_by(content, last=max(_LAST_USUAL, *right))
    if listed and (by_text := _named_by_text(content, listed)):
        named = named & by_text if named else by_text
    if len(named) != 1:
        return None
    return 1.0 if named.pop() in right else 0.0


def right_letters(reference: str, first: int | None) -> list[str]:
    """The reference's options. The list is empty unless every answer of the reference names one."""
    letters = [_right_letter(answer.strip(), first) for answer in unwrapped_answers_of(reference)]
    return letters if all(letters) else []


def _right_letter(answer: str, first: int | None) -> str:
    if first is not None and re.fullmatch(r"\d\d?", answer):
        letters_by_number = dict(enumerate(ascii_uppercase, start=first))
        return letters_by_number.get(int(answer), "")
    letter = re.fullmatch(r"\(?([A-Za-z])(?:[).:]\.?(?:\s.*)?)?", _plain(answer).strip(), re.S)
    return letter[1].upper() if letter else ""


def _named_by(reply: str, last: str) -> set[str]:
    """The options that the reply gives as its answer. `last` is the last letter that may be an option.

    The last mark that names any option counts. So a value that is boxed in the working hides nothing.
    """
    marks = marks_in(reply)
    for mark in reversed(marks):
        if _NO_OPTION.search(_plain(mark.text)):
            return set()
        if named := _opening(_plain(mark.text), last):
            if mark.kind == "box":
                named |= _unmarked(conclusion_after(mark, reply), last)
            return named | _listed_with(mark, reply, marks, last) | _not_taken_back(mark, reply, marks, last)
    if marks and marks[-1].kind == "field":
        return _unmarked(marks[-1].text, last)
    return _unmarked(reply, last)


def _named_by_text(reply: str, listed: dict[str, str]) -> set[str]:
    """The options whose text is the reply's marked answer, or else the whole reply."""
    marks = marks_in(reply)
    answers = amounts.of_reply(reply, Written()) if marks else [notation.read(reply)]
    if marks and marks[-1].kind != "box":
        is_in_words = not answers[0].values or _NO_OPTION.search(_plain(marks[-1].text))
        if is_in_words:
            answers = [notation.read(first_sentence(marks[-1].text))]
    options = {letter: notation.read(text) for letter, text in listed.items()}
    return {letter for letter, option in options.items() if all(_is_text_of(option, each) for each in answers)}


def _is_text_of(option: Written, answer: Written) -> bool:
    """One of the two may leave the unit out, unless that is per cent: 0.5 may mean 50% as well as 0.5%."""
    if option.is_only_an_option or answer.is_only_an_option:
        return option.text == answer.text
    if option.values and answer.values:
        units = {option.unit, answer.unit}
        units_agree = len(units) == 1 or ("" in units and "%" not in units)
        return units_agree and _value(option) == _value(answer)
    return bool(answer.text) and option.text.casefold() == answer.text.casefold()


def _value(answer: Written) -> Fraction | str:
    """A number however it is written, or else a formula without its spaces."""
    text = answer.values[0].replace(" ", "")
    number = _FRACTION.sub(r"\1\2/\3", text) if _FRACTION.fullmatch(text) else text
    return Fraction(number) if _RATIONAL.fullmatch(number) else text


def _not_taken_back(mark: Mark, reply: str, marks: list[Mark], last: str) -> set[str]:
    """Options that the reply has stated before, with no sign since that it has changed its mind."""
    named: set[str] = set()
    for earlier in marks:
        if mark.kind == earlier.kind == "statement" and earlier.start < mark.start:
            is_taken_back = _SECOND_THOUGHT.search(reply, earlier.start + 1, mark.end)
            if not is_taken_back:
                named |= _opening(_plain(earlier.text), last)
    return named


def _listed_with(mark: Mark, reply: str, marks: list[Mark], last: str) -> set[str]:
    """Options that come in one breath with the mark's: in a box just before it, or on the lines below it."""
    named: set[str] = set()
    for other in marks:
        between = _plain(reply[other.end : mark.start][:40]).strip()
        if other.kind == mark.kind == "box" and other.end <= mark.start and between in ("", ",", "and", "or"):
            named |= _opening(_plain(other.text), last)
    if mark.kind == "statement":
        lines = _plain(reply[mark.start : mark.end + _LOOKED_AT]).splitlines()[1:3]
        listed = [found[1] for line in lines if (found := _OPTION_LINE.match(line))]
        if len(listed) == 2:
            named.update(listed)
    return named


def _opening(text: str, last: str) -> set[str]:
    """The options with which a marked answer begins."""
    text = _FILLER.sub("", text, count=1)
    if several := _SEVERAL.match(text):
        return set(several[1].replace(" ", ""))
    found = _BRACKETED.match(text) or _BARE.match(text)
    if not found:
        return set()
    letter = _letter(found)
    if found.re is _BARE and letter > last:
        return set()
    named = {letter}
    if another := _ANOTHER.match(text, found.end()):
        named.add(_letter(another))
    if _ALL_OPTIONS.match(text):
        return {"A", "B"}
    sentence = re.split(r"(?<!\b[A-J])\. ", text, maxsplit=1)[0]
    return named | {_letter(further) for further in _FURTHER_ON.finditer(sentence)}


def _unmarked(reply: str, last: str) -> set[str]:
    """The options that a reply without a mark opens or closes with."""
    start = _plain(reply[:_LOOKED_AT]).strip()
    end = _plain(reply[-_LOOKED_AT:]).strip()
    closing = closing_line(end)
    if alone := re.fullmatch(r"\(?([A-Z])[).]{0,2}", closing):
        above = end.removesuffix(closing).splitlines()[-1:]  # it may be the last item of a list
        return {alone[1], *_OPTION_LINE.findall("".join(above))}
    if start.startswith("I. ") and "\n" in start:  # a Roman numeral
        return set()
    if start.startswith("A: "):  # short for "Answer"
        return set()
    if _ALL_OPTIONS.match(closing):
        return set()
    if len(start) <= 3:
        return _opening(start, last)
    if approved := set(_IS_CORRECT.findall(closing)):
        return approved
    named = {_letter(found) for found in _NAMED.finditer(closing)}
    if _OPTION_LINE.match(start) or _OPTION_LINE.match(closing):
        named.update(_OPTION_LINE.findall(start), _OPTION_LINE.findall(end))
    elif DENIAL.search(closing) or closing[-1:].islower() or not _ends_with_an_option(closing):
        return set()
    return named if all(letter <= last for letter in named) else set()


def _ends_with_an_option(line: str) -> bool:
    """Only the option's own text may follow, as in "is B. Argon."."""
    return bool(_NAMED.search(closing_sentence(line)) or re.search(r"\bis:? [A-Z]\. [^.]{1,80}\.?$", line))


def _letter(found: re.Match[str]) -> str:
    """From whichever of the pattern's groups has matched."""
    return next(group for group in found.groups() if group).upper()


def _plain(text: str) -> str:
    return _MARKUP.sub("", unicodedata.normalize("NFKC", text)).replace("\\ ", " ")
