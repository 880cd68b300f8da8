"""Find references that can't be graded against, before their replies are paid for."""

import logging
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tracemill.dataset.records import LIST_END
from tracemill.errors import UsageError
from tracemill.quality.grading import FIRST_OPTION
from tracemill.quality.grading.references import quoted_items
from tracemill.quality.judge import Judge
from tracemill.recipe import Source
from tracemill.storage import Storage
from tracemill.storage.tables import read_table, values
from tracemill.wording import counted

log = logging.getLogger(__name__)

_COLUMNS = ("source", "source_id", "reference")
_MOST_FOR_MATH = 2000  # different references of a source, since each takes milliseconds
# So many unusable references, if they are also so large a share, stop the run.
_MANY = 5
_LARGE_SHARE = 0.05
_SHOWN = 3
_ADVICE = {
    "math": "It needs a number or a formula, alone, in \\boxed{} or after ####. For text, use exact.",
    "choice": "For numbers, use choice_from_0 if option A is 0, and choice_from_1 if it is 1. For the option's text, "
    "use exact.",
}


@dataclass
class _References:
    """The references of one source."""

    rows: Counter[str] = field(default_factory=Counter)  # how many rows have each reference
    first_ids: dict[str, str] = field(default_factory=dict)  # the source_id of the first row with each
    lacking: int = 0  # rows without a reference


def check_references(
    storage: Storage, sources: Sequence[Source], selection: list[str], judge: Judge, stop: threading.Event
) -> None:
    graded = {source.label: source for source in sources if source.grade and source.reference_column}
    if not graded:
        return
    found = defaultdict[str, _References](_References)
    for label, source_id, reference in _rows(storage, selection):
        if label not in graded:
            continue
        if reference is None:
            found[label].lacking += 1
        else:
            found[label].rows[reference] += 1
            found[label].first_ids.setdefault(reference, source_id)
    for label, references in found.items():
        source = graded[label]
        if not references.rows:
            column = source.reference_column
            raise UsageError(f"Source {label}: the column {column} is empty in every row. Check reference_column.")
        if isinstance(source.grade, str):
            _report_lacking(source, references.lacking)
            _report_lists_as_text(source, references)
            _try_grader(source, references, judge, stop)


def _rows(storage: Storage, selection: list[str]) -> Iterator[tuple[str, str, str | None]]:
    """The source, source_id and reference of each prompt."""
    for key in selection:
        table = read_table(storage, key, _COLUMNS)
        yield from zip(*(values(table[name]) for name in _COLUMNS), strict=True)


def _fate(source: Source) -> str:
    return "are left out by keep_replies" if source.keep_replies else "get no score"


def _report_lacking(source: Source, count: int) -> None:
    if count:
        said = "%s: %s nothing in %s, and replies to such prompts %s."
        prompts = counted(count, "prompt has", "prompts have")
        log.warning(said, source.label, prompts, source.reference_column, _fate(source))


def _report_lists_as_text(source: Source, references: _References) -> None:
    if source.grade not in ("exact", "verbatim"):
        return
    if all(not each.endswith(LIST_END) and quoted_items(each) for each in references.rows):
        log.warning(
            "%s: every reference is text that looks like a list, and a reply has to give that whole list. If any one "
            "item is right, save %s as a column of lists, in JSONL or Parquet.",
            source.label,
            source.reference_column,
        )


def _try_grader(source: Source, references: _References, judge: Judge, stop: threading.Event) -> None:
    tried = list(references.rows)
    if source.grade == "math" and len(tried) > _MOST_FOR_MATH:
        tried = [tried[number * len(tried) // _MOST_FOR_MATH] for number in range(_MOST_FOR_MATH)]
    ids = references.first_ids
    failing = [each for each in tried if not judge.passes_its_own_reference(source, ids[each], each, stop)]
    if not failing:
        return
    count = sum(references.rows[each] for each in failing)
    total = sum(references.rows[each] for each in tried)
    is_choice = source.grade in FIRST_OPTION
    problem = "names no option" if is_choice else "has no answer that can be read"
    examples = "; ".join(f"row {ids[each]}: {_shortened(each)!r} {problem}" for each in failing[:_SHOWN])
    found = (
        f"`grade: {source.grade}` can't use {count:,} of the {total:,} references that it was tried on ({examples})."
    )
    is_many = count * 2 > total or (count >= _MANY and count > _LARGE_SHARE * total)
    is_misnumbered = is_choice and any(each.isdigit() for each in failing)  # so the others may be off by one
    if is_many or is_misnumbered:
        advice = _ADVICE.get("choice" if is_choice else str(source.grade), "It needs the answer's text alone.")
        raise UsageError(
            f"Source {source.label}: {found} {advice} Or name another reference_column, or drop those rows."
        )
    log.warning("%s: %s Their replies %s.", source.label, found, _fate(source))


def _shortened(reference: str) -> str:
    return reference.strip() if len(reference) <= 60 else f"{reference[:25]} ... {reference[-30:]}"
