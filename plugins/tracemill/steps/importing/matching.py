"""Go through the recipe's conversations as a run would, and answer their requests from the pile."""

import hashlib
import logging
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from tracemill.dataset import journal
from tracemill.dataset.conversation import Finished, Request, advance, next_messages
from tracemill.dataset.keys import settings_key
from tracemill.dataset.prompts import prompts_in
from tracemill.dataset.records import Asked, Generation, Origin, Prompt, Trace
from tracemill.dataset.runs.results import Mendable, Staged
from tracemill.digest import digest
from tracemill.model.messages import Ids, Message
from tracemill.model.spec import has_penalties
from tracemill.model.template import Unrenderable
from tracemill.quality.checker import read_reply
from tracemill.quality.judged_records import JudgedRecords
from tracemill.sources.replies import ReplyText
from tracemill.sources.rows import BadRow
from tracemill.sources.shapes.detect import Shapes
from tracemill.sources.shapes.found import Found
from tracemill.steps.importing.pile import OldReply, Pile
from tracemill.steps.importing.rebuilding import Rebuilder
from tracemill.steps.importing.rows import mark_of_id, mark_of_ids, mark_of_messages
from tracemill.steps.importing.sampling import Statement
from tracemill.steps.run import Run
from tracemill.steps.stage.modes import RowModes
from tracemill.storage.tables import read_table, values

log = logging.getLogger(__name__)

_HAS_ONE = "its prompt has a reply already"
_REPEATED = "the same reply is stored already"
# In text, these faults may be the old tool's as well as the model's.
_OF_THE_FORMAT = ("reasoning_unsplit", "reasoning_empty", "stray_marker")
# Tokenizing again changes a reply's length by less than this share and this many tokens.
_LOST_SHARE, _LOST_TOKENS = 0.05, 8


class _Turn(NamedTuple):
    """One turn of a conversation, as it would be sent."""

    prompt: Prompt  # cut short after this turn
    parent: Trace | None
    messages: tuple[Message, ...]
    ids: Ids


@dataclass
class Taken:
    """The account of the replies that an import has taken."""

    origins: Counter[Origin] = field(default_factory=Counter)
    tokens: int = 0
    cut: int = 0
    samplings: dict[str, dict[str, Any]] = field(default_factory=dict)  # by their settings' key
    rows: dict[str, list[int]] = field(default_factory=dict)  # their prompts', by staged file


class Matcher:
    def __init__(self, run: Run, pile: Pile, statement: Statement, staged: Sequence[Staged], taken: Taken) -> None:
        """It adds to `taken`."""
        self._taken = taken
        self._run = run
        self._pile = pile
        self._statement = statement
        self._stored = JudgedRecords(run.storage, journal.compact(run.storage), run.judge)
        self._stored_ids = set(self._stored.index.replies["id"].to_numpy().tolist())
        self._traces_in = lru_cache(2)(partial(journal.read_traces, run.storage))
        self._rebuilder = cache(lambda mode: Rebuilder(run.chat.of(mode)))
        self._modes = {source.label: RowModes(run.chat, run.recipe, source) for source in run.recipe.sources}
        self._rules = run.rules(Mendable())
        for rules in self._rules.values():
            rules.keep = None  # the run grades the replies, and draws again for a low score
        self._with_own_ids = _sources_with_own_ids(run, staged)
        self._ambiguous_ids = _ambiguous_ids(run, [each for each in staged if each.source in self._with_own_ids], pile)

    def match(self, part: str) -> None:
        """Offer the pile's replies to the prompts of this staged file."""
        for row, prompt in enumerate(prompts_in(read_table(self._run.storage, part))):
            before = self._taken.origins.total()
            if first := self._turn(prompt, 0, parent=None):
                for sample in range(self._rules[prompt.source].sampling.samples):
                    self._follow(prompt, sample, first)
            if self._taken.origins.total() > before:
                self._taken.rows.setdefault(part, []).append(row)
        log.info("Replies that fit so far: %s", f"{self._taken.origins.total():,}")

    def _follow(self, prompt: Prompt, sample: int, first: _Turn) -> None:
        turn: _Turn | None = first
        for number, follow_up in enumerate((*prompt.script.follow_ups, None)):
            if turn is None:
                return
            step = self._answer(turn, sample, is_whole_script=not prompt.script.follow_ups)
            if follow_up is None or isinstance(step, Request) or len(step.records) <= number:
                return
            record = step.records[-1]
            can_go_on = step.ending == "complete" and record.finish_reason == "stop" and not follow_up.calls
            if not can_go_on or record.calls or record.origin == "generated":
                return
            turn = self._turn(prompt, number + 1, self._trace(record))

    def _turn(self, prompt: Prompt, number: int, parent: Trace | None) -> _Turn | None:
        """None if the chat template can't show it."""
        chat = self._run.chat.of(prompt.mode)
        script = prompt.script
        messages = script.opening
        if parent:
            so_far = read_reply(chat, parent)
            messages = (*so_far.asked, *next_messages(so_far.message(), script.follow_ups[number - 1]))
        try:
            ids = np.array(chat.render(messages, script.tools), np.int32)
        except Unrenderable:
            return None
        cut_short = replace(prompt, script=replace(script, follow_ups=script.follow_ups[:number]))
        return _Turn(cut_short, parent, messages, ids)

    def _answer(self, turn: _Turn, sample: int, is_whole_script: bool) -> Request | Finished:
        """Offer the turn each reply that fits it, for as long as it needs one. Returns how it then stands."""
        prompt = turn.prompt
        rules = self._rules[prompt.source]
        marks = [mark_of_ids(turn.ids), mark_of_messages(self._run.chat, turn.messages, prompt.script.tools)]
        if is_whole_script and prompt.source in self._with_own_ids and prompt.source_id not in self._ambiguous_ids:
            marks.append(mark_of_id(prompt.source_id))
        step = advance(prompt, sample, self._lookup, rules)
        for number in self._pile.waiting(marks):
            if isinstance(step, Finished) or step.continues or step.turn < len(prompt.script.follow_ups):
                self._pile.leave(number, _HAS_ONE)
                continue
            try:
                trace = self._trace_of(self._pile.reply(number), turn, step)
                self._require_new(trace.generation, turn)
            except BadRow as reason:
                self._pile.leave(number, str(reason))
                continue
            key = rules.settings_keys[prompt.mode][0]
            self._pile.take(number, trace, key)
            self._taken.samplings[key] = self._run.settings.model.of(prompt.mode).sampling
            self._taken.origins[trace.generation.origin] += 1
            self._taken.tokens += len(trace.output_ids)
            step = advance(prompt, sample, self._lookup, rules)
            if isinstance(step, Request) and step.continues:
                self._taken.cut += 1
        return step

    def _trace_of(self, reply: OldReply, turn: _Turn, request: Request) -> Trace:
        """The checked record that a reply would be. Raises BadRow if it is to be left."""
        prompt = turn.prompt
        settings = self._run.settings
        model = settings.model.of(prompt.mode)
        sampling = self._rules[prompt.source].sampling
        self._statement.require(reply.sampling, model.sampling)
        if reply.call.arguments:
            asked = self._modes[prompt.source].arguments_of(Found("", [], call=reply.call), prompt.script)
            if asked != prompt.script.arguments:
                raise BadRow("its request has asked the chat template for another mode than the recipe's prompt has")
        output = reply.output
        if isinstance(output, ReplyText):
            output = self._rebuilder(prompt.mode).ids(output, turn.ids, bool(reply.is_cut))
            if reply.counted and reply.counted - len(output) > _LOST_SHARE * reply.counted + _LOST_TOKENS:
                raise BadRow("its text is shorter than what the server has counted, so a part of it is gone")
        stops = np.flatnonzero(np.isin(output, model.stop_ids))
        if len(stops) and stops[0] < len(output) - 1:
            raise BadRow("it goes on after a stop token, so it was padded or rendered from text, or ignored that token")
        is_whole = len(stops) > 0
        if not is_whole and has_penalties(model.sampling):
            raise BadRow("it is cut, and a reply with penalties can't be continued")

        # The same reply has the same id in any import, with or without its stop token, so it is never stored twice.
        origin: Origin = "retokenized" if reply.is_retokenized else "imported"
        drawn = settings_key(model, {}, sampling.seed, settings.epoch)
        said = hashlib.sha256((output[:-1] if is_whole else output).tobytes()).hexdigest()
        content = digest(drawn, mark_of_ids(turn.ids), said, reply.equals_before)
        before = np.concatenate([turn.parent.prompt_ids, turn.parent.output_ids]) if turn.parent else None
        record = Generation(
            id=content[:16] + digest(content, origin)[:16],
            key=request.key,
            created=time.time_ns() // 1000,
            run="",
            session="",
            source=prompt.source,
            conversation=prompt.id,
            parent=request.parent.id if request.parent else None,
            continues=None,
            finish_reason="stop" if is_whole else "length",
            error=None,
            cap=len(output),  # so a cut reply goes on, as far as the recipe allows
            prompt_tokens=len(turn.ids),
            output_tokens=len(output),
            extends_parent=before is not None and np.array_equal(turn.ids[: len(before)], before),
            calls=(),
            origin=origin,
            imported_tokens=len(output),
            sample=request.sample,
        )
        checks = self._run.built_in_checks[prompt.mode]
        trace = checks.checked(Trace(record, turn.ids, output, turn.messages, prompt.script.tools))
        faults = trace.generation.faults
        if isinstance(reply.output, ReplyText) and (fault := next((f for f in faults if f in _OF_THE_FORMAT), None)):
            raise BadRow(f"its text fails the check {fault}, which may be the old tool's doing")
        if not is_whole and "repetition" in faults:  # a run would have cut it too, and not paid for more
            trace = checks.checked(replace(trace, generation=replace(record, finish_reason="loop")))
        return trace

    def _require_new(self, record: Generation, turn: _Turn) -> None:
        """A file may also hold what a run has generated, as that server's log does."""
        if int(record.id[:16], 16) in self._stored_ids or self._pile.has_taken(record.id):
            raise BadRow(_REPEATED)
        rules = self._rules[record.source]
        for sample in range(rules.sampling.samples if turn.parent is None else 0):
            for key in rules.keys(Asked(turn.prompt, sample, turn=0), parent=None, resample=0):
                for other in self._stored.index.lookup(key):
                    is_as_long = other.output_tokens >= record.output_tokens
                    could_be = other.output_tokens == record.output_tokens or record.finish_reason != "stop"
                    if other.origin == "generated" and is_as_long and could_be:
                        raise BadRow("it may be a reply that a run has stored already")

    def _lookup(self, key: str, asked: Asked) -> list[Generation]:
        taken = [trace.generation for trace in self._pile.taken_under(key)]
        return [*self._stored.checked(key, asked.prompt.mode), *taken]

    def _trace(self, record: Generation) -> Trace:
        if record.file:
            return self._traces_in(record.file)[record.id]
        return next(trace for trace in self._pile.taken_under(record.key) if trace.generation.id == record.id)


def _sources_with_own_ids(run: Run, staged: Sequence[Staged]) -> set[str]:
    """Other sources' rows are known by their numbers, which another tool may have counted otherwise."""
    return {
        source.label
        for source, each in zip(run.recipe.sources, staged, strict=True)
        if source.id_column or Shapes(source).row_id(dict.fromkeys(each.reading.columns, "an id"))
    }


def _ambiguous_ids(run: Run, staged: Sequence[Staged], pile: Pile) -> set[str]:
    """Of the ids by which replies name their prompts, those that several prompts have."""
    conversations: dict[str, str] = {}
    ambiguous = set()
    for part in (part for each in staged for part in each.parts):
        table = read_table(run.storage, part, ["source_id", "id"])
        for source_id, conversation in zip(values(table["source_id"]), values(table["id"]), strict=True):
            if (
                pile.waiting([mark_of_id(source_id)])
                and conversations.setdefault(source_id, conversation) != conversation
            ):
                ambiguous.add(source_id)
    return ambiguous
