"""Expected failures. Each message names the cause and the fix, so none needs a traceback."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class TracemillError(Exception):
    """A failure that another try may get past."""

    exit_status = 1


class FatalError(TracemillError):
    """A failure that needs a person, so Airflow doesn't retry it."""


class UsageError(FatalError):
    """A wrong recipe or call."""

    exit_status = 2


class Stopped(TracemillError):
    """The work was told to stop."""

    def __init__(self) -> None:
        super().__init__("Stopped on request. Finished generations are stored; run again to resume.")


def suggestion(word: str, known: Iterable[str], fallback: str | None = None) -> str:
    options = sorted(known)
    close = difflib.get_close_matches(word, options, n=1)
    if close:
        return f"Did you mean {close[0]}?"
    return f"Known: {', '.join(options)}." if fallback is None else fallback
