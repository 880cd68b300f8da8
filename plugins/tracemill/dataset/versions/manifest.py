"""Published versions: their manifest, and the pointer to the latest."""

import hashlib
from collections.abc import Mapping
from datetime import datetime
from typing import Any, BinaryIO

import msgspec

from tracemill.dataset.runs.results import InputCounts, OutputCounts, ReplaySummary, SourceReading, Spending
from tracemill.dataset.sessions import Session
from tracemill.trainers.commands import Training

LATEST = "latest.json"
# Folders of a data set.
SHARED = "files"
WITHDRAWN = "withdrawn"
COUNTS = "work/counts"
LISTINGS = "work/listings"
PUBLISHING = "work/publishing"  # a folder for each version whose files are being written
# The stems of a version's shards. All but the last hold replies.
TRAIN = "data/train"
VALIDATION = "data/validation"
QUARANTINED = "quarantine/part"
LOW_SCORE = "low-score/part"
DUPLICATED = "duplicates/part"

_WEIGHT_BYTES_PER_GPU = 60 << 30


class Latest(msgspec.Struct, frozen=True):
    version: str


class File(msgspec.Struct, frozen=True, omit_defaults=True):
    path: str
    bytes: int
    sha256: str
    rows: int | None = None
    content: str | None = None  # a digest of what it was made from, by which a later version knows it
    shared: bool = False  # it is stored once for all versions, and not at its path

    @property
    def identity(self) -> str:
        return self.content or self.sha256

    @property
    def stem(self) -> str:
        return self.path.rpartition("-")[0]

    @property
    def number(self) -> int:
        return int(self.path.rpartition("-")[2].partition(".")[0])

    @property
    def split(self) -> str | None:
        return {TRAIN: "train", VALIDATION: "validation"}.get(self.stem)

    @property
    def holds_replies(self) -> bool:
        return self.stem in (TRAIN, VALIDATION, QUARANTINED, LOW_SCORE)


class Withdrawn(msgspec.Struct, frozen=True):
    """What is left of a version that held forgotten rows."""

    replaced_by: str | None
    rows: list[str]  # the ids of its published rows that the replacement lacks


class Counts(msgspec.Struct, frozen=True):
    read: int
    selected: int
    duplicate: int
    filtered: int
    rejected: int
    published: int
    quarantined: int
    pending: int
    low_score: int = 0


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
    functions: dict[str, str] = {}  # a digest of each of the recipe's own checks and graders, by its place there
    amends: str | None = None  # the version that this is, less its forgotten rows
    mixed: list[str] = []  # how the servers behind its rows differ, if they do

    @property
    def cautions(self) -> list[str]:
        """What anyone should know who trains on it."""
        found = []
        if self.replay.status == "mismatch":
            found.append(f"Its ids may not be what the model saw and produced. The replay proof found a {self.replay}.")
        if self.mixed:
            found.append(f"A later server behind its rows differs from the earlier ones: {'; '.join(self.mixed)}.")
        for session in self.servers:
            if session.imported and session.accepted_despite:
                found.append(f"Another model may have written its imported replies: {session.accepted_despite}.")
        return found

    def training(self, folder: str, splits: Mapping[str, int], drafter: str = "eagle3") -> Training:
        """For the commands that train on a copy of this version's rows, with these `splits`, in `folder`."""
        told = (session.server.flags or {} for session in reversed(self.servers))
        flags = next((each for each in told if "tp_size" in each and each.get("device") != "cpu"), {})
        return Training(
            model=self.model["path"],
            commit=self.model["commit"],
            family=self.model["family"],
            trust_remote_code=self.model["trust_remote_code"],
            tensors=self.model.get("tensors"),
            layers=self.model.get("layers"),
            tp_size=flags.get("tp_size") or _gpus_to_hold(self.model),
            pp_size=flags.get("pp_size", 1),
            folder=folder,
            splits=splits,
            longest_row=self.statistics.longest_row,
            draft_vocab_size=self.draft_vocab.size,
            drafter=drafter,
        )


def _gpus_to_hold(model: dict[str, Any]) -> int:
    """The fewest GPUs of 80 GB, in a power of two, that hold the weights and leave room to read one row."""
    sizes = {file["name"]: file["size"] for file in model["weights"]}
    # Mistral's repositories have the weights a second time, in files of this name.
    weights = sum(size for name, size in sizes.items() if not name.startswith("consolidated")) or sum(sizes.values())
    if model.get("stored_dtype") == "float32" and not model.get("stored_quantization"):
        weights //= 2  # vLLM loads them in 16 bits
    gpus = 1
    while weights > gpus * _WEIGHT_BYTES_PER_GPU:
        gpus *= 2
    return gpus


def measure(stream: BinaryIO) -> tuple[int, str]:
    """The size and the SHA-256 of a stream's content."""
    size = 0
    sha256 = hashlib.sha256()
    while block := stream.read(16 << 20):
        size += len(block)
        sha256.update(block)
    return size, sha256.hexdigest()


def version_name(started: datetime, content: str) -> str:
    return f"{started:%Y%m%dT%H%M%S}{started.microsecond // 1000:03d}Z-{content}"


def uses_key(version: str) -> str:
    return f"work/uses/{version}.json"


def shared_key(file: File) -> str:
    return f"{SHARED}/{file.sha256}.{file.path.rpartition('.')[2]}"


def counts_key(shard: File) -> str:
    return f"{COUNTS}/{shard.identity}.parquet"


def listing_key(shard: File) -> str:
    return f"{LISTINGS}/{shard.sha256}.parquet"


def derived_keys(file: File) -> tuple[str, str]:
    """The keys of the token counts and the listing that a file may have."""
    return counts_key(file), listing_key(file)


def withdrawn_key(version: str) -> str:
    return f"{WITHDRAWN}/{version}.json"


def file_order(file: File) -> tuple[bool, str]:
    """A sort key that puts the published rows first. Parts that `pull` joins follow each other."""
    return not file.split, file.path


def rows_by_split(files: list[File]) -> dict[str, int]:
    rows = {split: sum(file.rows or 0 for file in files if file.split == split) for split in ("train", "validation")}
    return {split: count for split, count in rows.items() if count}
