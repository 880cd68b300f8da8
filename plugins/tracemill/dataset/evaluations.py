"""What `tracemill evaluate` has measured of a drafter. It is figures alone, so `forget` finds nothing in it."""

from contextlib import suppress
from datetime import datetime
from typing import Any

import msgspec

from tracemill.errors import FatalError
from tracemill.storage import Storage, documents

_FOLDER = "evaluations"


class Estimate(msgspec.Struct, frozen=True):
    value: float
    margin: float | None  # half of its 95% interval. One sample gives none.

    @property
    def low(self) -> float:
        return self.value - (float("inf") if self.margin is None else self.margin)

    @property
    def high(self) -> float:
        return self.value + (float("inf") if self.margin is None else self.margin)

    def __format__(self, form: str) -> str:
        form = form or ".2f"
        return f"{self.value:{form}}" if self.margin is None else f"{self.value:{form}} ± {self.margin:{form}}"


class Acceptance(msgspec.Struct, frozen=True):
    """Of all replies, or of some share of their tokens."""

    length: Estimate  # the tokens that one step of the target model gives
    replies: int
    steps: int
    accepted: int  # drafts


class Position(msgspec.Struct, frozen=True):
    accepted: Estimate  # the share of all steps
    if_reached: Estimate | None  # the share of the steps whose earlier drafts were all accepted


class Speed(msgspec.Struct, frozen=True):
    """Tokens a second."""

    low_load: Estimate
    full_load: Estimate
    requests: int  # that were being answered at once, at the full load


class Prompts(msgspec.Struct, frozen=True):
    origin: str  # "validation" or "unused"
    sent: int
    left_out: int  # since the reply looped, or the prompt didn't fit


class Rival(msgspec.Struct, frozen=True):
    drafter: str
    gain: Estimate  # in acceptance length, on the same prompts
    is_comparable: bool  # it drafts by the same algorithm, and as many tokens, so that a step costs about the same


class Evaluation(msgspec.Struct, frozen=True, kw_only=True):
    created: datetime
    version: str | None
    drafter: str
    drafter_id: str | None  # of its files. An attached server doesn't show them.
    trained_on: str | None  # the version, if the user has named it
    flags: dict[str, Any]  # of the server
    prompts: dict[str, Prompts]  # by source
    overall: Acceptance
    by_source: dict[str, Acceptance]
    by_part: dict[str, Acceptance]
    by_context: dict[str, Acceptance]
    by_position: list[Position]
    weak_sources: dict[str, list[str]]  # with the recipe's lines that would add more of each
    speed_with: Speed | None = None
    speed_without: Speed | None = None
    generate_with_it: bool | None = None  # None: the two speeds were not both measured
    verdict: str = ""
    rival: Rival | None = None
    notes: list[str] = []

    @property
    def beats_rival(self) -> bool:
        return self.rival is not None and self.rival.is_comparable and self.rival.gain.low > 0


def store_evaluation(storage: Storage, evaluation: Evaluation) -> str:
    """Returns where. It is beside the version rather than in it, since a version never changes."""
    key = f"{_FOLDER}/{evaluation.version or 'unpublished'}/{evaluation.created:%Y%m%dT%H%M%S%fZ}.json"
    documents.write(storage, key, evaluation)
    return f"{storage.uri}/{key}"


def all_evaluations(storage: Storage) -> list[Evaluation]:
    """Oldest first, without any that can't be read."""
    found = []
    for key in storage.list(_FOLDER):
        with suppress(FatalError):
            found.append(documents.read(storage, key, Evaluation))
    return sorted(filter(None, found), key=lambda evaluation: evaluation.created)
