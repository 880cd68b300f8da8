"""Rows that overlap with a forgotten row: they have one of its texts, and are not the same prompt.

Such a row may be a copy that a template has joined with other columns, or another question on the same passage. Only a
person can tell, so nothing is removed until one has.
"""

from collections.abc import Iterator
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from tracemill.dataset.forgetting import finding
from tracemill.dataset.forgetting.sightings import distinct, each_text, having, names
from tracemill.dataset.tombstones import Forgotten
from tracemill.errors import UsageError

Overlaps = Literal["remove", "keep"]


def settle_overlaps(
    forgotten: Forgotten, sightings: pa.Table, gone: pa.Table, choice: Overlaps | None
) -> Iterator[str]:
    """Add to `forgotten` what has to go along with `gone`, and yield remarks for the user."""
    gone_texts = distinct(each_text(gone), "text")
    holders = having(each_text(sightings), text=gone_texts)
    common = _common_texts(holders)
    sought: set[int] = set()
    longest: set[int] = set()
    for row in gone.select(["source", "texts", "listing"]).filter(pc.is_valid(gone["texts"])).to_pylist():
        own = [text for text in row["texts"] if (row["source"], text) not in common]
        sought.update(own or row["texts"])
        longest.update(own if row["listing"] else own[:1])  # any cell of a rejected row may be its question

    # A copy under one setting may be more than that under another, which shows what sets it apart.
    other_forms = having(sightings.filter(sightings["selected"]), row=distinct(gone, "row"))
    conversations = distinct(having(holders, text=sought), "conversation") | distinct(other_forms, "conversation")
    overlapping = finding.survivors(having(sightings, conversation=conversations), forgotten)
    if len(overlapping):
        if choice is None:
            raise UsageError(
                f"Other rows overlap with what you have named, and may be copies of it: {names(overlapping)}. "
                "Nothing is removed. Read them with `tracemill show URI --id ID`, and add `--overlaps remove` or "
                "`--overlaps keep`. To remove only some, name those too."
            )
        if choice == "remove":
            finding.add_sighted(forgotten, overlapping)
            finding.add_other_forms(forgotten, sightings)
        yield f"These rows overlap with it, and {'go too' if choice == 'remove' else 'stay'}: {names(overlapping)}."

    staying = finding.survivors(holders, forgotten)
    if sharing := names(having(staying, text=gone_texts - sought)):
        yield f"Other rows keep a text that is common in its source: {sharing}. If that has to go, name them too."
    forgotten.texts |= longest - distinct(staying, "text")


def _common_texts(holders: pa.Table) -> set[tuple[str, int]]:
    """Each source with each text that several of its rows have, such as an instruction.

    An edit of another cell changes only a row's `row` mark, and another template only its `gist`.
    """
    identity = pc.coalesce(holders["row"].cast(pa.string()), holders["conversation"])
    groups = holders.append_column("identity", identity).group_by(["source", "text"])
    counts = groups.aggregate([("identity", "count_distinct"), ("gist", "count_distinct")])
    several = counts.filter((pc.field("identity_count_distinct") > 1) & (pc.field("gist_count_distinct") > 1))
    return {(row["source"], row["text"]) for row in several.to_pylist()}
