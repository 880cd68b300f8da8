"""A command's work in someone else's process, such as a notebook's. That process is left as it was found."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from numbers import Integral
from pathlib import Path

from huggingface_hub.utils.tqdm import are_progress_bars_disabled, enable_progress_bars

from tracemill.cli.terminal import plain
from tracemill.errors import Stopped, UsageError
from tracemill.recipe import Recipe, load_recipe


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return plain(f"{self.formatTime(record, '%H:%M:%S')} {record.getMessage()}").plain


@contextmanager
def log_shown() -> Iterator[None]:
    """Log to standard error meanwhile, unless the caller's own logging shows our progress, or has chosen not to."""
    log = logging.getLogger("tracemill")
    with ExitStack() as undo:
        if not (log.level or log.isEnabledFor(logging.INFO)):
            undo.callback(log.setLevel, log.level)
            log.setLevel(logging.INFO)
            undo.callback(setattr, log, "propagate", log.propagate)
            log.propagate = False
        if not log.hasHandlers():
            handler = logging.StreamHandler(sys.stderr)
            handler.setFormatter(_PlainFormatter())
            log.addHandler(handler)
            undo.callback(log.removeHandler, handler)
        yield


@contextmanager
def working_on(recipe: str | os.PathLike[str]) -> Iterator[Recipe]:
    if not isinstance(recipe, str | os.PathLike):
        raise UsageError(f"Give the path of a recipe's YAML file, and not a {type(recipe).__name__}.")
    had_progress_bars = not are_progress_bars_disabled()
    try:
        with log_shown():
            yield load_recipe(Path(recipe).expanduser())
    except KeyboardInterrupt:
        raise KeyboardInterrupt(str(Stopped())) from None  # without the steps' long traceback
    finally:
        if had_progress_bars and are_progress_bars_disabled():  # as fetching a model's files leaves them
            enable_progress_bars()


def row_count(trial: object) -> int:
    """To the steps, a trial of 0 rows would be a full run."""
    if isinstance(trial, bool) or not isinstance(trial, Integral) or int(trial) < 1:
        raise UsageError(f"trial={trial!r} is not a number of rows. Give 1 or more, or None for a full run.")
    return int(trial)
