"""Printing. Users' and models' text is never taken for markup or for terminal commands."""

import logging
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.padding import Padding
from rich.text import Text

from tracemill.wording import counted, table_lines

_out = Console(markup=False, highlight=False, emoji=False, force_jupyter=False)
_err = Console(markup=False, highlight=False, emoji=False, stderr=True)

_BEGAN = time.monotonic()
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
        gap = Text(f" [{counted(len(body) - most, 'character')}] ", "dim")
        body = Text.assemble(body[:half], gap, body[-half:])
    say(title, "bold")
    _out.print(Padding(body, (0, 0, 0, 2), expand=False))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    heading, *lines = table_lines(header, rows)
    say(heading, "bold")
    for line in lines:
        say(line)


def logs_to_a_terminal() -> bool:
    return _err.is_interactive


@contextmanager
def live_line(text: str) -> Iterator[Callable[[str], None]]:
    """A line that stays below the log, and is gone in the end. Yields the function that changes its text."""

    def change(new_text: str) -> None:
        nonlocal text
        text = new_text

    def line() -> Text:
        # Cut rather than wrapped: a log line is printed with the line below it, and neither is wrapped then.
        shown = _timed(plain(text.partition("\n")[0], "bold"))
        shown.truncate(_err.width - len("^C") - 1, overflow="ellipsis")
        return shown

    with Live(console=_err, get_renderable=line, transient=True, refresh_per_second=2, redirect_stdout=False):
        _err.show_cursor()  # or Ctrl-Z and `kill -9` would leave the shell without one
        yield change


def _timed(message: Text) -> Text:
    """After the time since the command began."""
    minutes, seconds = divmod(int(time.monotonic() - _BEGAN), 60)
    hours, minutes = divmod(minutes, 60)
    clock = f"{hours}:{minutes:02d}:{seconds:02d}" if hours else f"{minutes:2d}:{seconds:02d}"
    return Text.assemble((f"{clock} ", "dim"), message)


class _TimedLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else ""
        _err.print(_timed(plain(record.getMessage(), style)), soft_wrap=True)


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
