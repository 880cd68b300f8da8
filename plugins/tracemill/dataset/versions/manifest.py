"""Published versions: their manifest, and the pointer to the latest."""

import hashlib
from datetime import datetime
from typing import Any, BinaryIO

import msgspec

from tracemill.dataset.runs.results import InputCounts, OutputCounts, ReplaySummary, SourceReading, Spending
from tracemill.dataset.sessions import Session

LATEST = "latest.json"


class Latest(msgspec.Struct, frozen=True):
    version: str


class File(msgspec.Struct, frozen=True, omit_defaults=True):
    path: str
    bytes: int
    sha256: str
    rows: int | None = None


class Counts(msgspec.Struct, frozen=True):
    read: int
    selected: int
    duplicate: int
    filtered: int
    rejected: int
    published: int
    quarantined: int
    pending: int


class SourceSummary(msgspec.Struct, frozen=True):
    name: str
    origin: str
    revision: str
    shapes: dict[str, int]
    input: InputCounts
    output: OutputCounts
    reading: SourceReading = msgspec.field(default_factory=SourceReading)
    sampled: bool = False  # `shuffle` drew its rows by their position


class Coverage(msgspec.Struct, frozen=True):
    """How much of the training split's generated tokens the draft vocabulary holds."""

    size: int
    counted_on: str
    coverage: float
    best_coverage: float  # of a vocabulary counted afresh


class Uses(msgspec.Struct, frozen=True):
    """The journal files behind a version, which housekeeping must keep."""

    journals: list[str]


class Manifest(msgspec.Struct, frozen=True):
    name: str
    version: str
    partial: bool
    run: str
    started: datetime
    epoch: int
    tracemill: str
    counts: Counts
    splits: dict[str, int]
    statistics: OutputCounts
    replay: ReplaySummary
    draft_vocab: Coverage
    sources: list[SourceSummary]
    model: dict[str, Any]
    recipe: dict[str, Any]
    servers: list[Session]
    files: list[File] = []
    spending: Spending | None = None
    length_bias: str | None = None
    earlier_template_kwargs: list[dict[str, Any]] = []  # a row may have been made with these, from the same prompt


def measure(stream: BinaryIO) -> tuple[int, str]:
    """The size and the SHA-256 of a stream's content."""
    size, sha256 = 0, hashlib.sha256()
    while block := stream.read(16 << 20):
        size += len(block)
        sha256.update(block)
    return size, sha256.hexdigest()


def version_name(started: datetime, content: str) -> str:
    return f"{started:%Y%m%dT%H%M%S}{started.microsecond // 1000:03d}Z-{content}"


def uses_key(version: str) -> str:
    return f"work/uses/{version}.json"
