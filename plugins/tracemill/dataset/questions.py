"""Which conversations count as the same task, when some are to be held out of training."""

from tracemill.dataset.records import Script
from tracemill.digest import digest
from tracemill.model.words import words_of

MANY_ROWS = 10  # with fewer, a question is large only because its data set is small


def question_of(script: Script) -> int:
    """A hash of the words of the first user message."""
    asked = next((message.content for message in script.said if message.role == "user"), "")
    return int(digest(words_of(asked))[:16], 16)
