"""Versions never change. One that holds forgotten rows is written again without them, and then withdrawn."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tracemill import scratch
from tracemill.dataset.forgetting.sightings import having
from tracemill.dataset.records import Trace
from tracemill.dataset.runs.results import OutputCounts, SourceReading
from tracemill.dataset.tombstones import Forgotten
from tracemill.dataset.versions.card import render_card
from tracemill.dataset.versions.manifest import (
    DUPLICATED,
    LATEST,
    LOW_SCORE,
    PUBLISHING,
    QUARANTINED,
    Counts,
    File,
    Latest,
    Manifest,
    SourceSummary,
    Uses,
    Withdrawn,
    file_order,
    rows_by_split,
    uses_key,
    withdrawn_key,
)
from tracemill.dataset.versions.privacy import Privacy
from tracemill.dataset.versions.reader import Version, all_versions
from tracemill.dataset.versions.ready import ReadyFiles
from tracemill.dataset.versions.writer import VersionWriter
from tracemill.digest import digest
from tracemill.model.words import words_of
from tracemill.recipe.schema import Output
from tracemill.storage import Storage, documents
from tracemill.storage.tables import values, without, write_shard
from tracemill.trainers import vocabulary

_COLUMNS = ["id", "conversation_id", "source", "output_tokens", "reasoning_tokens"]
_REPORT = (
    b'<!doctype html><meta charset="utf-8"><p>The report showed sample rows, so it went when rows were taken down.\n'
)


@dataclass(frozen=True)
class Amendment:
    version: Version
    rows: dict[File, list[dict[str, Any]]]  # that are to go, by shard
    named: set[str]  # the sources whose summaries may quote what is forgotten

    @property
    def leaves_rows_to_train_on(self) -> bool:
        gone = sum(len(rows) for file, rows in self.rows.items() if file.split == "train")
        return gone < self.version.manifest.splits["train"]


def quotations(versions: Sequence[Version], forgotten: Forgotten, traces: Iterable[Trace]) -> set[str]:
    """The texts in the manifests that come from forgotten rows. `traces`: the forgotten replies.

    A manifest quotes an example prompt of each shape, and the words for which `exclude` removed rows.
    """
    readings = [source.reading for version in versions for source in version.manifest.sources]
    found = {
        example.text
        for reading in readings
        for example in reading.examples.values()
        if example.row in forgotten.rows or example.gist in forgotten.gists
    }
    # A match may have been cut inside its last word.
    matches = {text: words_of(text).rpartition(" ")[0] for reading in readings for text in reading.matches}
    if matches:
        for trace in traces:
            asked = words_of(" ".join(message.content for message in trace.messages if message.role == "user"))
            found.update(text for text, words in matches.items() if f" {words} " in f" {asked} ")
    return found


def amendment_of(version: Version, forgotten: Forgotten, quoted: set[str]) -> Amendment | None:
    """`quoted`: the texts in manifests that come from forgotten rows."""
    rows = {}
    for file in version.manifest.files:
        if not file.holds_replies:
            continue
        with version.parquet(file) as shard:
            every = shard.read(_COLUMNS, use_threads=False)
        if gone := having(every, conversation_id=forgotten.conversations).to_pylist():
            rows[file] = gone
    named = {row["source"] for gone in rows.values() for row in gone}
    for source in version.manifest.sources:
        shows_rows = source.reading.examples or source.input.rejected
        texts = {*source.reading.matches, *(example.text for example in source.reading.examples.values())}
        if texts & quoted or (source.name in forgotten.sources and shows_rows):
            named.add(source.name)
    return Amendment(version, rows, named) if named else None


def amend(storage: Storage, amendment: Amendment, forgotten: Forgotten) -> str | None:
    """Returns the new version's name. Each step can be repeated, and the old version goes last."""
    version = amendment.version
    old = version.name
    name = None
    lost = [row["id"] for file, rows in amendment.rows.items() if file.split for row in rows]
    if amendment.leaves_rows_to_train_on:
        gone = sorted(row["id"] for rows in amendment.rows.values() for row in rows)
        name = f"{old.rpartition('-')[0]}-{digest(old, gone, sorted(amendment.named))[:12]}"
        if uses := documents.read(storage, uses_key(old), Uses):
            documents.write(storage, uses_key(name), uses)
        with scratch.folder() as temporary:
            manifest = _write(storage, amendment, forgotten, name, temporary)
        Version(storage, f"versions/{name}/", manifest).require_whole()
    else:
        lost = [id_ for file in version.files("data/") for id_ in values(version.table(file)["id"])]
    _move_latest(storage, old, name)
    documents.write(storage, withdrawn_key(old), Withdrawn(name, lost))
    storage.delete([f"versions/{old}/manifest.json"])
    storage.delete([*storage.list(f"versions/{old}"), uses_key(old)])
    return name


def _move_latest(storage: Storage, withdrawn: str, replacement: str | None) -> None:
    """If `latest.json` names the withdrawn version, point it at the replacement, or else at the newest other one."""
    latest = documents.read(storage, LATEST, Latest)
    if latest is None or latest.version != withdrawn:
        return
    heir = replacement or max((each.name for each in all_versions(storage) if each.name != withdrawn), default=None)
    if heir:
        documents.write(storage, LATEST, Latest(heir))
    else:
        storage.delete([LATEST])


def _write(storage: Storage, amendment: Amendment, forgotten: Forgotten, name: str, temporary: Path) -> Manifest:
    version = amendment.version
    old = version.manifest
    shard = temporary / "shard.parquet"
    output = Output.model_validate(old.recipe["output"])
    work = f"{PUBLISHING}/{name}"
    ready = ReadyFiles(storage, work, base=version, exports=output.exports, vocab_size=old.model["vocab_size"])
    if not storage.exists(f"versions/{name}/manifest.json"):
        storage.delete(storage.list(f"versions/{name}"))  # an interrupted attempt's files may have other bytes
    folder = VersionWriter(storage, f"versions/{name}", output)
    shards = []
    copies = Counter[str]()  # duplicates of the forgotten rows, by source
    for file in old.files:
        if file.path.startswith("rejected/"):
            table = without(version.table(file), "source", forgotten.sources)
            write_shard(table, shard)
            folder.add(file.path, shard, len(table))
        elif file.stem == DUPLICATED:
            every = version.table(file)
            table = without(every, "source", forgotten.sources)
            table = without(table, "repeats_conversation_id", forgotten.conversations)
            copies += Counter(values(every["source"])) - Counter(values(table["source"]))
            write_shard(table, shard)
            folder.add(file.path, shard, len(table))
        elif file in amendment.rows:
            table = without(version.table(file), "conversation_id", forgotten.conversations)
            write_shard(table, shard)
            if len(table) or file.stem == QUARANTINED:
                shards.append(ready.completed(ready.store(file.path, shard, len(table), content=None), table))
        elif file.holds_replies:
            shards.append(ready.kept(file))
    folder.add_shards(shards)
    storage.delete(storage.list(work))
    draft = version.draft_vocabulary()
    folder.add_export_vocabularies(draft)
    folder.add(vocabulary.FILE, documents.encode(draft))
    folder.add("report.html", _REPORT)
    manifest = replace(
        _recounted(amendment, forgotten, copies), version=name, splits=rows_by_split(folder.files), files=folder.files
    )
    manifest = Privacy(old.recipe).manifest(manifest)
    folder.add("README.md", render_card(manifest, storage.uri, f"versions/{name}").encode())
    return documents.write_once(
        storage, f"versions/{name}/manifest.json", replace(manifest, files=sorted(folder.files, key=file_order))
    )


def _recounted(amendment: Amendment, forgotten: Forgotten, copies: Counter[str]) -> Manifest:
    """The manifest, with its rows and their tokens counted again. The other statistics stay those of the run."""
    old = amendment.version.manifest
    gone = defaultdict(list)  # by source
    for file, rows in amendment.rows.items():
        for row in rows:
            gone[row["source"]].append((file, row))
    sources = []
    for source in old.sources:
        if source.name in amendment.named or copies[source.name]:
            source = _summary(source, gone[source.name], copies[source.name], whole=source.name in forgotten.sources)
        sources.append(source)
    total = _less(old.statistics, [each for rows in gone.values() for each in rows])
    inputs = {
        name: sum(getattr(s.input, name) for s in sources)
        for name in ("read", "selected", "duplicate", "filtered", "rejected")
    }
    counts = Counts(
        **inputs,
        published=total.published,
        quarantined=total.quarantined,
        pending=total.pending,
        low_score=total.low_score,
    )
    return replace(old, sources=sources, statistics=total, counts=counts, amends=old.amends or old.version)


def _summary(source: SourceSummary, gone: list[tuple[File, dict[str, Any]]], copies: int, whole: bool) -> SourceSummary:
    """A source's summary without its forgotten rows and their `copies`. `whole`: the source itself is forgotten."""
    prompts = len({row["conversation_id"] for _, row in gone})
    rejected = source.input.rejected if whole else 0
    lost = prompts + copies + rejected
    given = replace(
        source.input,
        selected=source.input.selected - prompts,
        duplicate=source.input.duplicate - copies,
        rejected=source.input.rejected - rejected,
        filtered=source.input.filtered + lost,
        filtered_by=source.input.filtered_by | {"forgotten": source.input.filtered_by.get("forgotten", 0) + lost},
    )
    reading = SourceReading(source.reading.whole, source.reading.columns)
    return replace(source, input=given, output=_less(source.output, gone), reading=reading)


def _less(counts: OutputCounts, gone: list[tuple[File, dict[str, Any]]]) -> OutputCounts:
    published = [row for file, row in gone if file.split]
    return replace(
        counts,
        published=counts.published - len(published),
        quarantined=counts.quarantined - sum(file.stem == QUARANTINED for file, _ in gone),
        low_score=counts.low_score - sum(file.stem == LOW_SCORE for file, _ in gone),
        output_tokens=counts.output_tokens - sum(row["output_tokens"] for row in published),
        reasoning_tokens=counts.reasoning_tokens - sum(row["reasoning_tokens"] for row in published),
    )
