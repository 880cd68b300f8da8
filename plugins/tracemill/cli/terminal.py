"""Printing. Users' and models' text is never taken for markup or for terminal commands."""

import logging
import re
import time
from collections.abc import Callable, Iterable, Sequence

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

_out = Console(markup=False, highlight=False, emoji=False, force_jupyter=False)
_err = Console(markup=False, highlight=False, emoji=False, stderr=True)

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(text: object, style: str = "") -> Text:
    """The text, with each control character written out, such as \\x1b."""
    return Text(_CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), str(text)), style)


def say(text: object = "", style: str = "") -> None:
    _out.print(plain(text, style), soft_wrap=True)


def complain(text: str) -> None:
    _err.print(plain(text, "red"), soft_wrap=True)


def passage(title: str, text: str | Text, most: int = 1200) -> None:
    """Prints a titled, indented text. Of one that has over `most` characters, the middle is left out."""
    body = plain(text) if isinstance(text, str) else text
    if len(body) > most:
        half = most // 2
        gap = Text(f" [{len(body) - most:,} characters] ", "dim")
        body = Text.assemble(body[:half], gap, body[-half:])
    say(title, "bold")
    _out.print(Padding(body, (0, 0, 0, 2), expand=False))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Whole numbers get separators, and their columns are set to the right."""
    columns = [_aligned(name, cells) for name, *cells in zip(header, *rows, strict=True)]
    heading, *lines = ("  ".join(cells).rstrip() for cells in zip(*columns, strict=True))
    say(heading, "bold")
    for line in lines:
        say(line)


def _aligned(name: object, cells: Sequence[object]) -> list[str]:
    """A column's name and cells, all of one width."""
    numeric = all(isinstance(cell, int) for cell in cells)
    texts = [str(name), *(f"{cell:,}" if numeric else str(cell) for cell in cells)]
    width = max(map(len, texts))
    return [text.rjust(width) if numeric else text.ljust(width) for text in texts]


class _TimedLog(logging.Handler):
    """Prints each record after the time since the command began."""

    def __init__(self) -> None:
        super().__init__()
        self._began = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        minutes, seconds = divmod(int(time.monotonic() - self._began), 60)
        message = plain(record.getMessage(), "yellow" if record.levelno >= logging.WARNING else "")
        _err.print(Text.assemble((f"{minutes:2d}:{seconds:02d} ", "dim"), message), soft_wrap=True)


def show_log() -> None:
    log = logging.getLogger("tracemill")
    log.handlers = [_TimedLog()]
    log.propagate = False
    log.setLevel(logging.INFO)


def as_text(print_it: Callable[[], None]) -> str:
    """What the function would print, without its colours."""
    with _out.capture() as captured:
        print_it()
    return "\n".join(line.rstrip() for line in Text.from_ansi(captured.get()).plain.splitlines()).strip("\n")
