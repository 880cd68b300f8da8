"""Hold a version against its manifest."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracemill.dataset.migrations.versions import unlisted_duplicates
from tracemill.dataset.records import DATA
from tracemill.dataset.versions.manifest import File, Manifest, measure
from tracemill.dataset.versions.public import is_public_copy
from tracemill.dataset.versions.reader import Version
from tracemill.storage import Missing
from tracemill.storage.tables import from_parquet, values
from tracemill.wording import counted

# The field of the manifest's counts that says how many rows a folder has.
_COUNTED = {
    "data": "published",
    "quarantine": "quarantined",
    "low-score": "low_score",
    "rejected": "rejected",
    "duplicates": "duplicate",
}
_LISTS = ("rejected", "duplicates")  # of input rows
_COLUMNS = [
    "id",
    "conversation_id",
    "source",
    "input_ids",
    "loss_mask",
    "prompt_tokens",
    "output_tokens",
    "finish_reason",
]


@dataclass
class _Tally:
    """What the version's files hold."""

    rows: Counter[str] = field(default_factory=Counter)  # by folder
    ids: Counter[str] = field(default_factory=Counter)
    prompts: set[int] = field(default_factory=set)  # hashes of a source and a conversation


def verify(version: Version) -> list[str]:
    """Everything that is wrong with a version."""
    manifest = version.manifest
    counts = manifest.counts
    tally = _Tally()
    problems = [problem for file in manifest.files for problem in _file_problems(version, file, tally)]
    # The counts would only repeat those problems, and a public copy lacks the rows that were left out.
    if not problems and not is_public_copy(manifest):
        problems += _count_problems(manifest, tally)
    if counts.read != counts.selected + counts.duplicate + counts.filtered + counts.rejected:
        problems.append("counts.read is not selected + duplicate + filtered + rejected")
    if doubled := sum(count > 1 for count in tally.ids.values()):
        problems.append(f"{counted(doubled, 'row id occurs', 'row ids occur')} more than once")
    listed = {"manifest.json", "README.md", *(file.path for file in manifest.files)}
    return problems + [f"{key} is not in the manifest" for key in version.stored_sizes() if key not in listed]


def _file_problems(version: Version, file: File, tally: _Tally) -> Iterator[str]:
    """Also adds the file's rows to the tally."""
    try:
        with version.open(file) as stream:
            size, sha256 = measure(stream)
    except Missing:
        yield f"{file.path} is missing"
        return
    if (size, sha256) != (file.bytes, file.sha256):
        yield f"{file.path} does not match its checksum ({size:,} bytes; {file.bytes:,} expected)"
        return
    folder = file.path.partition("/")[0]
    if folder not in _COUNTED:
        return
    with version.open(file) as stream:
        table = from_parquet(stream, f"{version.uri}/{file.path}", ["source"] if folder in _LISTS else _COLUMNS)
    tally.rows[folder] += len(table)
    if len(table) != file.rows:
        yield f"{file.path} has {counted(len(table), 'row')}, and the manifest says {file.rows}"
    if folder not in _LISTS:
        tally.ids.update(table["id"].to_pylist())
        tally.prompts.update(map(hash, zip(values(table["source"]), values(table["conversation_id"]), strict=True)))
    if folder == "data":
        yield from (f"{file.path}: {problem}" for problem in _row_problems(table, version.manifest))


def _count_problems(manifest: Manifest, tally: _Tally) -> Iterator[str]:
    counts = manifest.counts
    rows = tally.rows + Counter(duplicates=unlisted_duplicates(manifest))
    for folder, name in _COUNTED.items():
        if getattr(counts, name) != rows[folder]:
            yield f"counts.{name} is {getattr(counts, name):,}, but {folder}/ holds {counted(rows[folder], 'row')}"
    if len(tally.prompts) != counts.selected - counts.pending - manifest.statistics.shared_prompts:
        yield f"rows come from {counted(len(tally.prompts), 'prompt')}, not from selected less pending"


def _row_problems(table: pa.Table, manifest: Manifest) -> Iterator[str]:
    if any(table.schema.field(name).type != DATA.field(name).type for name in _COLUMNS):
        yield "its columns have the wrong types"
        return
    lengths = pc.list_value_length(table["input_ids"]).to_numpy()
    ids, mask = (pc.list_flatten(table[name]).to_numpy() for name in ("input_ids", "loss_mask"))
    if not lengths.all() or (pc.list_value_length(table["loss_mask"]).to_numpy() != lengths).any():
        yield "a row is empty, or its loss_mask is not as long as its input_ids"
        return
    ends = np.cumsum(lengths)
    starts = ends - lengths
    generated = np.add.reduceat(mask, starts, dtype=np.int64)
    wrong_output = generated != table["output_tokens"].to_numpy()
    wrong_prompt = lengths - generated != table["prompt_tokens"].to_numpy()
    too_low = np.minimum.reduceat(ids, starts) < 0
    too_high = np.maximum.reduceat(ids, starts) >= manifest.model["vocab_size"]
    wrong = {
        "the token counts disagree with the ids and the mask": wrong_output | wrong_prompt,
        "the mask doesn't run from a prompt to generated ids": (mask[starts] != 0) | (mask[ends - 1] != 1),
        "there are ids outside the vocabulary": too_low | too_high,
    }
    yield from (f"in {counted(int(rows.sum()), 'row')}, {what}" for what, rows in wrong.items() if rows.any())
