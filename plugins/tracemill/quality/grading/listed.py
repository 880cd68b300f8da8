"""The options that a prompt lists. They count only as its one list, from A on, with no option longer than a line."""

import re
from itertools import pairwise
from string import ascii_uppercase
from typing import Any

_LATEX_LABEL = r"\\(?:text|textbf|mathrm|mathbf) ?\{ ?\(?([A-Z]) ?\)[ \\]*+\}"  # as in \textbf{(A) }
# The labels of a list that has a line for each option, and of one that runs on.
_LABELS = (
    re.compile(r"^[ \t]*+(?:\(([A-Z])\)|([A-Z])[.):][ \t])", re.M),
    re.compile(rf"{_LATEX_LABEL}|(?<!\S)\(([A-Z])\)"),
)
_LAYOUT = re.compile(r"\\q?quad|\\\\|\\ |(?<!\\)&")


def options_in(messages: list[dict[str, Any]]) -> dict[str, str]:
    """The text of each option, by its letter. Only the last question counts, since earlier ones may be examples."""
    questions = [message["content"] for message in messages if message["role"] == "user"]
    if not questions:
        return {}
    for pattern in _LABELS:
        labels = list(pattern.finditer(questions[-1]))
        letters = "".join(label[1] or label[2] for label in labels)
        if len(letters) > 1:
            return _texts(questions[-1], labels) if ascii_uppercase.startswith(letters) else {}
    return {}


def _texts(question: str, labels: list[re.Match[str]]) -> dict[str, str]:
    texts = [question[label.end() : following.start()] for label, following in pairwise(labels)]
    texts.append(question[labels[-1].end() :].partition("\n")[0])
    texts = [_LAYOUT.sub(" ", text).strip() for text in texts]
    if any(not text or "\n" in text for text in texts):  # where the last option ends can't be told then
        return {}
    return dict(zip(ascii_uppercase, texts, strict=False))
