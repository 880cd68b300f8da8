"""Versions never change. One that holds forgotten rows is written again without them, and then withdrawn."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tracemill import scratch
from tracemill.dataset.forgetting.recounting import counted_columns, recounted
from tracemill.dataset.forgetting.sightings import having, with_listings
from tracemill.dataset.records import Trace
from tracemill.dataset.tombstones import Forgotten
from tracemill.dataset.versions.card import render_card
from tracemill.dataset.versions.kept_faults import kept_faults_key, read_kept_faults, store_kept_faults
from tracemill.dataset.versions.manifest import (
    DUPLICATED,
    LATEST,
    PUBLISHING,
    QUARANTINED,
    File,
    Latest,
    Manifest,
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

_REPORT = (
    b'<!doctype html><meta charset="utf-8"><p>The report showed sample rows, so it went when rows were taken down.\n'
)


@dataclass(frozen=True)
class Amendment:
    version: Version
    rows: dict[File, list[dict[str, Any]]]  # that are to go, by shard
    rejected: dict[str, str]  # the listing of each rejected row that is to go, and its source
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


def amendment_of(version: Version, forgotten: Forgotten, quoted: set[str], listings: set[str]) -> Amendment | None:
    """`quoted`: the texts in manifests that come from forgotten rows. `listings`: those of forgotten rejected rows."""
    rows = {}
    for file in version.manifest.files:
        if not file.holds_replies:
            continue
        if gone := having(counted_columns(version, file), conversation_id=forgotten.conversations).to_pylist():
            rows[file] = gone
    rejected: dict[str, str] = {}
    for file in version.files("rejected/") if listings else ():
        listed = having(with_listings(version.table(file)), listing=listings)
        rejected.update(zip(values(listed["listing"]), values(listed["source"]), strict=True))
    named = {row["source"] for gone in rows.values() for row in gone} | set(rejected.values())
    for source in version.manifest.sources:
        shows_rows = source.reading.examples or source.input.rejected
        texts = {*source.reading.matches, *(example.text for example in source.reading.examples.values())}
        if texts & quoted or (source.name in forgotten.sources and shows_rows):
            named.add(source.name)
    return Amendment(version, rows, rejected, named) if named else None


def amend(storage: Storage, amendment: Amendment, forgotten: Forgotten) -> str | None:
    """Returns the new version's name. Each step can be repeated, and the old version goes last."""
    version = amendment.version
    old = version.name
    name = None
    lost = [row["id"] for file, rows in amendment.rows.items() if file.split for row in rows]
    if amendment.leaves_rows_to_train_on:
        gone = sorted(row["id"] for rows in amendment.rows.values() for row in rows)
        name = (
            f"{old.rpartition('-')[0]}-{digest(old, gone, sorted(amendment.named), *sorted(amendment.rejected))[:12]}"
        )
        if uses := documents.read(storage, uses_key(old), Uses):
            documents.write(storage, uses_key(name), uses)
        store_kept_faults(storage, name, without(read_kept_faults(version), "id", gone))
        with scratch.folder() as temporary:
            manifest = _write(storage, amendment, forgotten, name, temporary)
        Version(storage, f"versions/{name}/", manifest).require_whole()
    else:
        lost = [id_ for file in version.files("data/") for id_ in values(version.table(file)["id"])]
    _move_latest(storage, old, name)
    documents.write(storage, withdrawn_key(old), Withdrawn(name, lost))
    storage.delete([f"versions/{old}/manifest.json"])
    storage.delete([*storage.list(f"versions/{old}"), uses_key(old), kept_faults_key(old)])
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
    rejected = Counter[str]()  # the rejected rows that go, by source
    for file in old.files:
        if file.path.startswith("rejected/"):
            every = version.table(file)
            table = without(with_listings(every), "listing", set(amendment.rejected)).drop_columns("listing")
            table = without(table, "source", forgotten.sources)
            rejected += Counter(values(every["source"])) - Counter(values(table["source"]))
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
    manifest = recounted(version, amendment.rows, amendment.named, forgotten, copies=copies, rejected=rejected)
    manifest = replace(manifest, version=name, splits=rows_by_split(folder.files), files=folder.files)
    manifest = Privacy(old.recipe).manifest(manifest)
    folder.add("README.md", render_card(manifest, storage.uri, f"versions/{name}").encode())
    return documents.write_once(
        storage, f"versions/{name}/manifest.json", replace(manifest, files=sorted(folder.files, key=file_order))
    )
