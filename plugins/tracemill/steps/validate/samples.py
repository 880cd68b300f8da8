"""Chooses the rows that a finished run's page shows as samples."""

import logging
from collections.abc import Callable

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from tracemill.dataset import journal
from tracemill.dataset.records import Verdict
from tracemill.dataset.runs.results import Scores
from tracemill.model.chat import Chat
from tracemill.quality.checker import read_reply
from tracemill.steps.validate.statistics import ConversationCounts
from tracemill.storage import Storage
from tracemill.web.rows.files import LOW_SCORE_REASON
from tracemill.web.rows.samples import NO_SCORE_REASON, Quota, Samples, sample_of
from tracemill.web.rows.shown import ShownRow
from tracemill.wording import counted

log = logging.getLogger(__name__)

_FILES = 2  # few, since each is read whole
_REPLY_CHARACTERS = 120
_REFERENCE_CHARACTERS = 40


def choose_samples(
    storage: Storage, chat: Callable[[], Chat], verdicts: pa.Table, conversations: dict[str, ConversationCounts]
) -> Samples:
    """Sound rows come first. Each journal file holds a mix of the sources, so a few files are enough."""
    unscored = _show_unscored(storage, chat, conversations)
    quota = Quota(each=4)
    already_shown = {(row.source, row.source_id) for row in unscored}
    rows = []
    for file in _files_by_quarantined_rows(verdicts)[:_FILES]:
        traces = journal.read_traces(storage, file)
        in_file = verdicts.filter(pc.equal(verdicts["file"], file))
        for verdict in msgspec.convert(in_file.to_pylist(), list[Verdict]):
            if (verdict.source, verdict.source_id) in already_shown:
                continue
            reasons = (LOW_SCORE_REASON,) if verdict.low_score else verdict.reasons
            if quota.take(verdict.source, reasons):
                trace = traces[verdict.record]
                rows.append(sample_of(chat(), trace, source_id=verdict.source_id, reasons=reasons, spans=verdict.spans))
    return Samples(sorted(rows + unscored, key=lambda row: bool(row.reasons)))


def _files_by_quarantined_rows(verdicts: pa.Table) -> list[str]:
    """The journal files, those with the most quarantined rows first."""
    quarantined = pc.greater(pc.list_value_length(verdicts["reasons"]), 0)
    rows = pa.table({"file": verdicts["file"], "quarantined": quarantined})
    files = rows.group_by("file").aggregate([("quarantined", "sum")])
    return list(files.sort_by([("quarantined_sum", "descending"), ("file", "ascending")])["file"].to_pylist())


def _show_unscored(
    storage: Storage, chat: Callable[[], Chat], conversations: dict[str, ConversationCounts]
) -> list[ShownRow]:
    """A few replies to which a grader gave no score. Logs how they end too, so that the user can see why."""
    samples = []
    for source, counts in conversations.items():
        if not counts.unscored:
            continue
        lines = []
        for source_id, mode, reference, record in counts.unscored:
            trace = journal.read_traces(storage, record.file)[record.id]
            answer = read_reply(chat().of(mode), trace).message().content
            ending = answer.strip()[-_REPLY_CHARACTERS:]
            against = f", with the reference {reference.strip()[-_REFERENCE_CHARACTERS:]!r}," if reference else ""
            lines.append(f"  row {source_id}{against} ends {ending!r}")
            samples.append(sample_of(chat(), trace, source_id=source_id, reasons=(NO_SCORE_REASON,)))
        scores = sum(counts.scores.values(), Scores())
        log.warning(
            "%s: %s of %s no score, and the accuracy leaves them out. For example:\n%s",
            source,
            f"{scores.unscored:,}",
            counted(scores.replies, "reply has", "replies have"),
            "\n".join(lines),
        )
    return samples
