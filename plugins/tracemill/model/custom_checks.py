"""Users' own checks: a function that takes a Candidate, and returns whether it fails."""

import importlib
import inspect
import runpy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tracemill.errors import FatalError, UsageError
from tracemill.model.digest import digest


@dataclass(frozen=True)
class Candidate:
    """One reply that stopped by itself."""

    messages: list[dict[str, Any]]  # what the model was shown
    reasoning: str
    content: str
    tool_calls: list[dict[str, Any]]
    prompt_ids: list[int]
    output_ids: list[int]


@dataclass(frozen=True)
class CustomCheck:
    name: str
    function: Callable[[Candidate], object]
    code: str  # a digest of its module, so that an edit checks stored replies again

    def fails(self, candidate: Candidate) -> bool:
        try:
            return bool(self.function(candidate))
        except Exception as error:
            raise FatalError(
                f"The check {self.name} raised {type(error).__name__}: {error}. Mend it and run again; "
                "every generation is kept."
            ) from error


def load_check(name: str, target: str) -> CustomCheck:
    """`target` is package.module:function, or /path/file.py:function."""
    place, _, attribute = target.rpartition(":")
    try:
        if place.endswith(".py"):
            source = Path(place).read_text()
            namespace = runpy.run_path(place)
        else:
            module, source = importlib.import_module(place), ""
            namespace = vars(module)
            with suppress(OSError, TypeError):
                source = inspect.getsource(module)
    except Exception as error:
        raise UsageError(f"validate.custom.{name}: cannot load {place} ({type(error).__name__}: {error}).") from None
    if not callable(namespace.get(attribute)):
        raise UsageError(f"validate.custom.{name}: {place} has no function {attribute}.")
    return CustomCheck(name, namespace[attribute], digest(attribute, source))
