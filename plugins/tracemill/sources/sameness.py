"""When two prompts are the same task. Only what can't change a task is ever left out of the comparison.

So there is no likeness by degrees: one added word, one letter's case or one indented line can make another problem.
"""

import re
import unicodedata
from typing import Literal

from tracemill.dataset.records import Script
from tracemill.digest import digest

Dedupe = Literal["normalized", "exact", "near"]

# Where text is quoted, laid out or computed with, its spaces and punctuation may be the point.
_NOT_PROSE = re.compile(r"""["“”„«»‘`\[\]{}<>|\\\t]""")
_ABOUT_THE_TEXT = (
    *("translat", "punctuat", "proofread", "grammar", "grammatical", "correct", "rewrit", "rephras", "paraphras"),
    *("polite", "sentence", "spaces", "spacing", "character", "letter", "capitali", "case", "word", "repeat"),
)
_OPENER = re.compile(
    r"(?:what|why|how|who|when|where|which|is|are|can|could|do|does|please|write|explain|describe|give|tell|list|"
    r"name|create|find|solve|calculate|compute|summari[sz]e)(?= \w)",
    re.IGNORECASE,
)
_SPACES = re.compile(r"(?<=\S)[ \xa0]+(?=\S)")
_GREETING = re.compile(r"(?:(?:[Hh]i|[Hh]ello|[Hh]ey)[,!.] )?(?:(?:[Pp]lease|[Kk]indly),? )?")
_THANKS = re.compile(r"(?:(?<=[.?!]) [Tt]hank(?:s| you)(?: in advance)?[.!]*|, please[.?]?)$")
_CLOSING_MARK = re.compile(r"(?<![.?])[.?。？]$")  # not `!`, which may be a factorial
_LAST_CHARS = 40


def task_hash(script: Script, dedupe: Dedupe) -> int:
    """Equal for prompts that `dedupe` takes for duplicates."""
    said = [
        (message.role, _compared(message.content, near=dedupe == "near" and message.role == "user"), message.tool_calls)
        for message in script.said
    ]
    return int(digest(script if dedupe == "exact" else (said, script.tools, script.arguments))[:16], 16)


def _compared(text: str, near: bool) -> str:
    text = unicodedata.normalize("NFC", text)
    if "\n" in text.strip():
        return "\n".join(line.rstrip() for line in text.split("\n")).strip("\n")
    text = text.strip()
    if not _is_plain_prose(text):
        return text
    text = _SPACES.sub(" ", text)
    if near and ":" not in text:  # what follows a colon is often the task's material
        text = _without_manners(text.replace("’", "'"))
    return text[0].lower() + text[1:] if _OPENER.match(text) and text[1].islower() else text


def _is_plain_prose(text: str) -> bool:
    if _NOT_PROSE.search(text) or text.startswith("'") or " '" in text or "('" in text:
        return False
    lowered = text.lower()
    return not any(word in lowered for word in _ABOUT_THE_TEXT)


def _without_manners(text: str) -> str:
    bare = _GREETING.sub("", text, count=1)
    for ending in (_THANKS, _CLOSING_MARK):
        if found := ending.search(bare, max(0, len(bare) - _LAST_CHARS)):
            bare = bare[: found.start()]
    return bare or text
