"""Find the places where a reply marks its answer. What such an answer means is for each grader to say."""

import json
import re
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Literal, NamedTuple

_MOST_MARKS = 30  # of one kind, from the reply's end
_LONGEST_ANSWER = 4000  # characters

_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox) ?\{|\\[{}]|[{}]")
_BARE_BOX = re.compile(r"\\boxed (-?[\w.]{1,40})")
_TAG = re.compile(r"<(/?)(?:final[_ -]?)?answer>|<\|(begin|end)_of_box\|>", re.I)
# The key `answer` of a JSON object or a Python dict, and a string as its value.
_KEY = re.compile(r"""[{,\n]\s{0,40}(["'])(?:(?:final|correct)[_ ]?)?answer\1\s{0,9}:\s{0,40}""", re.I)
_STRING = re.compile(r""""((?:[^"\\]|\\.)*+)"(?=\s*+(?:[,}`]|$))|'((?:[^'\\]|\\.)*+)'(?=\s*+[,}])""", re.S)
# LaTeX commands that JSON would take for escapes.
_UNESCAPED_LATEX = re.compile(r"(?<!\\)\\(?:frac|boxed|begin|beta|binom|text|times|theta|tan|tfrac|right|rho|neq)\b")
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*+([^\n]*+)")
_ONLY_A_VALUE = re.compile(r"[-−$€£]{0,2}\d[\d,]*+(?:[./]\d+)?%?|\(?[A-Z]\)?")

# A statement leads in with a word for "answer", perhaps qualified, and then "is", a colon or the end of its line.
_ANSWER = (
    r"answer|(?:correct|right|best|closest|final|appropriate) (?:option|choice|letter)|antwort|réponse|respuesta|"
    r"resposta|risposta|antwoord|odpowiedź|jawaban(?:nya)?|jibu|cevap|svar(?:et)?|ответ|відповідь|đáp án|उत्तर|الإجابة"
)
_QUALIFIER = (
    r"correcte?|correct[ao]|correta|corretta|finale?|choice|option|here|therefore|thus|then|"
    r"(?:to|for) (?:the|this|your) (?:question|problem)"
)
_IS = r"is|are|(?:would|should|must|will) be|ist|lautet|est|es|é|è|adalah|ni|är|là"
_STATEMENT = re.compile(
    rf"(?:(?<![^\W_])(?:{_ANSWER})(?: (?:{_QUALIFIER})){{0,2}}"
    rf"(?:[ *_]{{0,4}}(?:(?<![^\W_])(?:{_IS})(?![^\W_])(?:[ *_]{{0,3}}[:：])?|[:：=])|[*_ ]{{0,3}}(?=\n))"
    r"|(?:答案|正确选项|正確選項|答え|正解|정답|답)[ *]{0,3}"
    r"(?:(?:应该|应|應該|應)?(?:是|为|為|选|選)[:：]?|は[:：、]?|은|[:：]|[】\]][:：]?)"
    r"|故选[:：]?|答[:：])",
    re.I,
)
# What makes a statement one of some other answer than the reply's own.
_NOT_ITS_OWN = re.compile(
    r"\b(?:wrong|incorrect|tempting|naive|common|possible|previous|if(?: the)?|whether(?: the)?|your|an|no|another)"
    r" $|(?:错误|錯誤)的?$",
    re.I,
)
_OPENS_A_LINE = re.compile(r"(?:^|\n)[#*_ ]*+(?:final |correct )?$", re.I)
_APPROVAL = re.compile(r"\b(?:this|that|our|my) answer is (?:correct|right|reasonable|consistent)\b", re.I)
_LEADING_MARKUP = re.compile(r"(?:[*_]{1,3}(?=\s))?\s*+")
_IN_LATEX_TEXT = re.compile(r"\\text(?:bf)?\{[^{}]*$")
_DISPLAY = re.compile(r"\\\[.*?\\\]|\$\$.*?\$\$|```.*?```", re.S)  # a formula or code that is set apart
_SENTENCE_END = re.compile(
    r"(?<![A-Z]\.[A-Z]\.)(?<!Mr\.)(?<!Ms\.)(?<!Dr\.)(?<!Mrs\.)(?<=[.!?]) +(?![a-z ])|(?<=\.\*\*) +(?=[A-Z])|"
    r"(?<=[。！？])"
)
_COURTESY = re.compile(
    r"\W*+(?:I hope|Hope th|Let me know|Please let me know|Feel free|If you have any|Is there any|Do you |Would you )",
    re.I,
)
CONCLUDING = re.compile(r"\W*+(?:(?:Therefore|Thus|Hence|So|In conclusion)\b|因此|所以|综上)")
_QUESTION = re.compile(r"\n[#* ]{0,6}(?:Question|Q|Problem)[* ]{0,2}:")
_PREAMBLE = 100  # characters, within which a reply may repeat its own question

# A sign that a sentence denies or doubts what it names.
DENIAL = re.compile(
    r"\b(?:not|cannot|unable|neither|none|incorrect|wrong|sorry|unknown|impossible|insufficient|incomplete|nicht|pas)\b|"
    r"n['’]t\b|\b(?:more|additional) information\b|无法|不能|不是|错误|\?",
    re.I,
)
OPENING_TRUTH = re.compile(r"\W{0,3}(yes|no|true|false)\**[,.]", re.I)  # as in "Yes, because"


class Mark(NamedTuple):
    """An answer that a reply marks as such. `start` and `end` take in what marks it."""

    kind: Literal["field", "box", "hashes", "statement"]  # a field is a tag, or a key of JSON
    text: str
    start: int
    end: int


def marks_in(reply: str) -> list[Mark]:
    """In the reply's order. A field holds the answer alone, so beside a field nothing else counts."""
    found = [*_tags(reply), *_json_fields(reply)] or [*boxes_in(reply), *_hashes(reply), *_statements(reply)]
    return sorted((mark for mark in found if len(mark.text) <= _LONGEST_ANSWER), key=lambda mark: mark.start)


def boxes_in(text: str) -> list[Mark]:
    """The innermost boxes that are closed and hold something."""
    boxes = [Mark("box", bare[1].rstrip("."), *bare.span()) for bare in _BARE_BOX.finditer(text)]
    opened: list[re.Match[str]] = []  # boxes and plain braces
    last_box_start = -1
    for brace in _BOX_OR_BRACE.finditer(text):
        if brace[0] in ("\\{", "\\}"):  # escaped, and so only text
            continue
        if brace[0] != "}":
            opened.append(brace)
        elif opened:
            opener = opened.pop()
            holds_a_box = last_box_start >= opener.start()
            if opener[0] != "{" and not holds_a_box:
                boxes.append(Mark("box", text[opener.end() : brace.start()].strip(), opener.start(), brace.end()))
                last_box_start = opener.start()
    return sorted((box for box in boxes if box.text), key=lambda box: box.start)[-_MOST_MARKS:]


def before_a_further_question(reply: str) -> str:
    """The reply up to a question of its own, which a model that has seen worked examples may go on to ask."""
    for question in islice(_QUESTION.finditer(reply), _MOST_MARKS):
        before = reply[: question.start()]
        if len(before) > _PREAMBLE or marks_in(before):
            return before
    return reply


def first_sentence(text: str) -> str:
    return _SENTENCE_END.split(text, maxsplit=1)[0]


def closing_line(reply: str) -> str:
    """The last line with any word in it that is no courtesy. A formula that is set apart counts as one line."""
    end = _DISPLAY.sub(lambda found: _on_one_line(found[0]), reply[-_LONGEST_ANSWER:])
    lines = [line.strip() for line in end.splitlines() if re.search(r"\w", line) and not _COURTESY.match(line)]
    return lines[-1] if lines else ""


def closing_sentence(reply: str) -> str:
    sentences = [each for each in _SENTENCE_END.split(closing_line(reply)) if each and not _COURTESY.match(each)]
    return sentences[-1] if sentences else ""


def conclusion_after(mark: Mark, reply: str) -> str:
    """The reply's closing sentence, if that begins after the mark and with a word such as "Therefore"."""
    sentence = closing_sentence(reply)
    is_after = sentence == closing_sentence(reply[mark.end :])
    return sentence if is_after and CONCLUDING.match(sentence) else ""


def _on_one_line(display: str) -> str:
    return display if display.startswith("```") else " ".join(display.split())


def _tags(reply: str) -> Iterator[Mark]:
    opener = None
    for tag in _TAG.finditer(reply):
        is_closer = tag[1] == "/" or tag[2] == "end"
        if not is_closer:
            opener = tag
        elif opener:
            yield Mark("field", reply[opener.end() : tag.start()].strip(), opener.start(), tag.end())
            opener = None


def _json_fields(reply: str) -> Iterator[Mark]:
    """Models often write JSON that no parser takes, so only the answer's own value is read."""
    for key in deque(_KEY.finditer(reply), _MOST_MARKS):
        value = _json_value(reply[key.end() : key.end() + _LONGEST_ANSWER])
        yield Mark("field", value, key.start(), key.end() + len(value))


def _json_value(rest: str) -> str:
    """The value with which `rest` begins: a string, other sound JSON, or else the rest of the line."""
    if string := _STRING.match(rest):
        return _unescaped(string[1] or string[2] or "")
    try:
        _, end = json.JSONDecoder().raw_decode(rest)
    except (ValueError, RecursionError):
        end = 0
    if end and rest[end:].lstrip().startswith(("}", ',"', ', "', ",\n")):
        return rest[:end]
    line = rest.partition("\n")[0].strip()
    if line.count("}") > line.count("{"):
        line = line.removesuffix("}").strip()
    line = line.removesuffix(",").replace('\\"', '"')
    return line[1:-1] if line.startswith('"') and line.endswith('"') else line


def _unescaped(string: str) -> str:
    if _UNESCAPED_LATEX.search(string):
        return string
    try:
        return str(json.loads(f'"{string}"', strict=False))
    except ValueError:
        return string.replace("\\\\", "\\")


def _hashes(reply: str) -> Iterator[Mark]:
    """`####` opens a Markdown heading too, but a heading is neither a bare value nor a reply's last line."""
    end = len(reply.rstrip())
    for found in deque(_HASHES.finditer(reply), _MOST_MARKS):
        text = found[1].strip()
        below = reply[found.end() :].strip()
        if not text and "\n" not in below:  # the answer has a line of its own
            text = below
            below = ""
        if text and (not below or _ONLY_A_VALUE.fullmatch(text)):
            yield Mark("hashes", text, found.start(), min(found.end(), end))


def _statements(reply: str) -> Iterator[Mark]:
    """A statement's answer is the rest of its line, or the next line if that rest is empty."""
    for lead_in in deque(_STATEMENT.finditer(reply), _MOST_MARKS):
        before = reply[max(0, lead_in.start() - 40) : lead_in.start()]
        is_bare_word = lead_in[0].rstrip("*_ ").lower() == "answer"
        if _NOT_ITS_OWN.search(before) or (is_bare_word and not _OPENS_A_LINE.search(before)):
            continue
        if _APPROVAL.search(reply, max(0, lead_in.start() - 5), lead_in.end() + 12):
            continue
        rest = reply[lead_in.end() : lead_in.end() + _LONGEST_ANSWER]
        if _IN_LATEX_TEXT.search(before):
            rest = rest.replace("}", "", 1)
        rest = _LEADING_MARKUP.sub("", rest, count=1)
        display = _DISPLAY.match(rest)
        text = display[0] if display and "\n" in display[0] else rest.partition("\n")[0].strip()
        if text:
            yield Mark("statement", text, lead_in.start(), lead_in.end() + len(text))
