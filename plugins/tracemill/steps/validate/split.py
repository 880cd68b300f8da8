"""Which rows go to the validation split. All that open with the same question go to the same side."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tracemill.dataset.migrations.replies import keep_published_sides
from tracemill.dataset.questions import MANY_ROWS
from tracemill.dataset.records import seeded_order
from tracemill.dataset.versions.reader import Version


def held_out(verdicts: pa.Table, share: float, latest: Version | None) -> NDArray[np.bool_]:
    """For each row, whether it goes to the validation split."""
    if not share:
        return np.zeros(len(verdicts), bool)
    questions, question_of_row = np.unique(verdicts["question"].to_numpy(), return_inverse=True)
    is_held_out = seeded_order(questions, "split") / 2**64 < share
    # An opening that much of the set has, such as "Hi", would take all those rows away from training.
    rows = np.bincount(question_of_row[verdicts["sample"].to_numpy() == 0], minlength=len(questions))
    is_held_out &= rows <= max(MANY_ROWS, 2 * share * rows.sum())
    if latest and latest.manifest.recipe["output"]["validation_share"] == share:
        is_held_out = keep_published_sides(is_held_out, question_of_row, verdicts, latest)
    return is_held_out[question_of_row]
