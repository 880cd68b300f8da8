"""A version's manifest, counted again without its forgotten rows. What tells of the run, like its spending, stays."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from tracemill.dataset.migrations.versions import full_recipe
from tracemill.dataset.records import REPLAY_MISMATCH
from tracemill.dataset.runs.results import OutputCounts, Scores, SourceReading
from tracemill.dataset.tombstones import Forgotten
from tracemill.dataset.versions.kept_faults import read_kept_faults
from tracemill.dataset.versions.manifest import LOW_SCORE, QUARANTINED, Counts, File, Manifest, SourceSummary
from tracemill.dataset.versions.reader import Version
from tracemill.storage.tables import values, without

_LENGTHS = ["conversation_id", "source", "prompt_tokens", "output_tokens"]
_COUNTED = [
    *_LENGTHS,
    *("id", "sample", "turn", "finish_reason", "reasoning_tokens", "reasons", "reference", "score", "origin"),
]

Row = dict[str, Any]


def counted_columns(version: Version, file: File) -> pa.Table:
    """Those that the shard has."""
    with version.parquet(file) as shard:
        return shard.read([name for name in _COUNTED if name in shard.schema_arrow.names], use_threads=False)


def recounted(
    version: Version,
    rows: Mapping[File, list[Row]],
    named: Collection[str],
    forgotten: Forgotten,
    *,
    copies: Counter[str],
    rejected: Counter[str],
) -> Manifest:
    """`rows`: those that go. `named`: the sources that lose their quotations.

    `copies` and `rejected`: how many duplicates and rejected rows go, by source.
    """
    old = version.manifest
    kept_faults = read_kept_faults(version)
    kept_by_id = dict(zip(values(kept_faults["id"]), values(kept_faults["kept"]), strict=True))
    gone = defaultdict(list)  # by source
    for file, own in rows.items():
        for row in own:
            faults = [*row.get("reasons", ()), *kept_by_id.get(row["id"], ())]
            gone[row["source"]].append(row | {"file": file, "faults": faults})
    staying = pa.concat_tables(_lengths(version, forgotten))

    sources = []
    for source, settings in zip(old.sources, full_recipe(old)["sources"], strict=True):
        if source.name in named or copies[source.name]:
            own = gone[source.name]
            output = _less(source.output, own, staying.filter(pc.equal(staying["source"], source.name)))
            output = replace(output, scores=_scores_without(source.output, own, settings) if output.rows else Scores())
            source = _less_input(source, own, copies[source.name], rejected[source.name])
            source = replace(source, output=output, reading=SourceReading(source.reading.whole, source.reading.columns))
        sources.append(source)
    total = _less(old.statistics, [row for own in gone.values() for row in own], staying)
    total = replace(total, scores=sum((source.output.scores for source in sources), Scores()))
    inputs = {
        name: sum(getattr(source.input, name) for source in sources)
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


def _lengths(version: Version, forgotten: Forgotten) -> Iterator[pa.Table]:
    """Of the published rows that stay."""
    for file in version.files("data/"):
        with version.parquet(file) as shard:
            rows = without(shard.read(_LENGTHS, use_threads=False), "conversation_id", forgotten.conversations)
        yield rows.drop_columns("conversation_id")


def _less_input(source: SourceSummary, gone: list[Row], copies: int, rejected: int) -> SourceSummary:
    prompts = len({row["conversation_id"] for row in gone})
    lost = prompts + copies + rejected
    given = replace(
        source.input,
        selected=source.input.selected - prompts,
        duplicate=source.input.duplicate - copies,
        rejected=source.input.rejected - rejected,
        filtered=source.input.filtered + lost,
        filtered_by=source.input.filtered_by | {"forgotten": source.input.filtered_by.get("forgotten", 0) + lost},
    )
    return replace(source, input=given)


def _less(counts: OutputCounts, gone: list[Row], staying: pa.Table) -> OutputCounts:
    published = [row for row in gone if row["file"].split]
    quarantined = [row for row in gone if row["file"].stem == QUARANTINED]
    generated = staying["output_tokens"].to_numpy()
    return replace(
        counts,
        published=counts.published - len(published),
        quarantined=counts.quarantined - len(quarantined),
        low_score=counts.low_score - sum(row["file"].stem == LOW_SCORE for row in gone),
        truncated=counts.truncated - sum(row["finish_reason"] == "length" for row in gone),
        faulty=counts.faulty - sum(row["finish_reason"] != "length" for row in quarantined),
        faults=dict(Counter(counts.faults) - Counter(fault for row in gone for fault in row["faults"])),
        generated_tokens=counts.generated_tokens - sum(row["output_tokens"] for row in gone),
        output_tokens=counts.output_tokens - sum(row["output_tokens"] for row in published),
        imported=counts.imported - sum(row.get("origin") == "imported" for row in published),
        retokenized=counts.retokenized - sum(row.get("origin") == "retokenized" for row in published),
        reasoning_tokens=counts.reasoning_tokens - sum(row["reasoning_tokens"] for row in published),
        median_output_tokens=float(np.median(generated)) if len(generated) else 0,
        longest_row=int((staying["prompt_tokens"].to_numpy() + generated).max(initial=0)),
    )


def _scores_without(counts: OutputCounts, gone: list[Row], source: dict[str, Any]) -> Scores:
    """Accuracy is of each sample's first sound reply. Where one may have been replaced for its score, no row tells."""
    if (source["keep_replies"] or {}).get("resamples") and counts.resampled:
        return counts.scores
    scores = counts.scores
    last_turns = {(row["conversation_id"], row["sample"]): row for row in sorted(gone, key=lambda row: row["turn"])}
    for row in last_turns.values():
        if row["finish_reason"] != "stop" or set(row.get("reasons", ())) - {REPLAY_MISMATCH}:
            continue
        if (score := row.get("score")) is not None:
            scores -= Scores(count=1, total=score, squares=score**2)
        elif scores.unscored and (row.get("reference") is not None or not isinstance(source["grade"], str)):
            scores -= Scores(unscored=1)
    return scores
