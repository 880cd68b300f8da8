"""Which records make up each selected conversation."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from tracemill.dataset import journal
from tracemill.dataset.conversation import Finished, Request, Rules, advance, rows_of
from tracemill.dataset.journal import unfinished
from tracemill.dataset.journal.checker import Checker
from tracemill.dataset.records import VERDICTS, Generation, Verdict
from tracemill.dataset.runs.results import ReplaySummary, Spending
from tracemill.dataset.sessions import LEAST_TOLERANCE, read_session
from tracemill.dataset.storage import Storage
from tracemill.dataset.storage.tables import prompts_in, read_table, to_table
from tracemill.steps.validate.spending import Ledger
from tracemill.steps.validate.statistics import ConversationCounts


@dataclass(frozen=True)
class Choice:
    verdicts: pa.Table
    conversations: dict[str, ConversationCounts]  # by source
    replay: ReplaySummary
    sessions: list[str]
    files: list[str]
    spending: Spending
    begun: int  # pending replies that have some of their tokens


def choose(storage: Storage, selection: list[str], rules: Rules, checker: Checker) -> Choice:
    journal.drain_spool(storage)
    index, ledger = journal.Index(storage, journal.compact(storage), checker), Ledger(rules)
    drafts = unfinished.tidy(storage, index.lookup, index.retired)
    replays = {result.record: result for result in journal.read_replays(storage)}
    tables, sessions, files = [], set[str](), set[str]()
    proven: dict[journal.Replayed, str] = {}
    conversations: dict[str, ConversationCounts] = defaultdict(lambda: ConversationCounts(Counter()))
    seen: list[Generation] = []
    discarded, begun = dict[str, int](), dict[str, int]()

    def lookup(key: str) -> Sequence[Generation]:
        records = index.lookup(key)
        seen.extend(records)
        if key in index.discarded_tokens:
            discarded[key] = index.discarded_tokens[key]
        for record in records:
            files.add(record.file)
            if record.id in replays:
                proven[replays[record.id]] = record.session
        return records

    for key in selection:
        rows: list[Verdict] = []
        for prompt in prompts_in(read_table(storage, key)):
            counted = conversations[prompt.source]
            steps = [advance(prompt, sample, lookup, rules) for sample in range(rules.sampling.samples)]
            finished = [step for step in steps if isinstance(step, Finished)]
            if len(finished) < len(steps):
                counted.pending += 1
                begun |= {s.key: drafts[s.key] for s in steps if isinstance(s, Request) and s.key in drafts}
                ledger.note(seen, None)
            else:
                for sample, step in enumerate(finished):
                    rows += rows_of(prompt, sample, step, rules)
                    for record in step.records:
                        sessions.update((record.session, *record.earlier_sessions))
                    counted.endings[step.ending] += 1
                    counted.resampled += step.resampled
                ledger.note(seen, [record for step in finished for record in step.records])
            seen.clear()
        tables.append(to_table(rows, VERDICTS))
    replay = _replay_summary(proven, rules.validation.replay.tolerance)
    preflight = sum(session.preflight_tokens for id_ in sessions if (session := read_session(storage, id_)))
    made = index.replies.select(["id", "output_tokens"]).filter(
        pc.is_in(index.replies["session"], pa.array(sessions, pa.string()))
    )
    spending = ledger.close(made, sum(discarded.values()), sum(begun.values()), preflight, replay.tokens)
    return Choice(
        pa.concat_tables(tables), conversations, replay, sorted(sessions), sorted(files), spending, len(begun)
    )


def _replay_summary(sessions: dict[journal.Replayed, str], given: float | None) -> ReplaySummary:
    """It shows the distance and tolerance of the row that is furthest out for its server."""
    if not sessions:
        return ReplaySummary("not checked", given or LEAST_TOLERANCE)
    doubted = sorted({session for result, session in sessions.items() if result.distance > result.limit(given)})
    worst = max(sessions, key=lambda result: result.distance / result.limit(given))
    status: Literal["mismatch", "agrees"] = "mismatch" if doubted else "agrees"
    tokens = sum(result.tokens for result in sessions)
    return ReplaySummary(status, worst.limit(given), len(sessions), tokens, worst.distance, doubted)
