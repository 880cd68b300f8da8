"""Find references that can't be graded against, before their replies are paid for."""

import logging
from collections import Counter
from collections.abc import Sequence

from tracemill.dataset.storage import Storage
from tracemill.dataset.storage.tables import read_table, values
from tracemill.errors import UsageError
from tracemill.model.grading import FIRST_OPTION
from tracemill.model.grading.answers import right_letter
from tracemill.recipe import Source

log = logging.getLogger(__name__)

_COLUMNS = ("source", "source_id", "reference")


def check_references(storage: Storage, sources: Sequence[Source], selection: list[str]) -> None:
    graded = {source.label: source for source in sources if source.grade and source.reference_column}
    rows, lacking = Counter[str](), Counter[str]()
    for key in selection if graded else ():
        if "reference" not in (table := read_table(storage, key, _COLUMNS)).column_names:
            continue
        for label, source_id, reference in zip(*(values(table[name]) for name in _COLUMNS), strict=True):
            if source := graded.get(label):
                rows[label] += 1
                lacking[label] += reference is None
                if reference and isinstance(source.grade, str) and source.grade in FIRST_OPTION:
                    _require_an_option(source.grade, label, source_id, reference)
    for label, count in (+lacking).items():
        column = graded[label].reference_column
        if count == rows[label]:
            raise UsageError(f"Source {label}: the column {column} is empty in every row. Check reference_column.")
        fate = "are left out by keep_replies" if graded[label].keep_replies else "get no score"
        if isinstance(graded[label].grade, str):
            log.warning("%s: %s prompts have nothing in %s, so their replies %s.", label, f"{count:,}", column, fate)


def _require_an_option(grade: str, label: str, source_id: str, reference: str) -> None:
    if right_letter(reference, FIRST_OPTION[grade]) is None:
        raise UsageError(
            f"Source {label}, row {source_id}: the reference {reference[:40]!r} names no option, as `grade: {grade}` "
            "reads it. For numbers, use choice_from_0 if option A is 0, and choice_from_1 if it is 1. For the "
            "option's text, use exact."
        )
