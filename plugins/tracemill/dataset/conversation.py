"""The one place that decides what a conversation needs next. Plan, generate and validate all ask here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import msgspec

from tracemill.dataset.keys import generation_key, row_id, settings_key
from tracemill.dataset.records import FollowUp, Generation, Prompt, Verdict
from tracemill.dataset.runs.results import Mendable
from tracemill.dataset.runs.settings import Settings
from tracemill.model.messages import Message
from tracemill.recipe.schema import Sampling, Validate

Lookup = Callable[[str], Sequence[Generation]]
Ending = Literal["complete", "failed_check", "tool_mismatch", "too_long", "unrenderable"]


@dataclass(frozen=True)
class Request:
    key: str
    turn: int
    parent: Generation | None
    continues: Generation | None
    again: bool  # this turn has gone wrong before, so another failure says nothing about the server

    @property
    def seed(self) -> int:
        """One shared seed would correlate all replies. 31 bits, as old servers keep seeds in an int32."""
        return int(self.key[:8], 16) >> 1


class Finished(msgspec.Struct, frozen=True):
    records: list[Generation]  # one for each turn
    ending: Ending
    resampled: int


class Rules:
    """The settings that decide how a conversation goes on."""

    def __init__(self, settings: Settings, sampling: Sampling, validation: Validate, mendable: Mendable) -> None:
        self.outgrown, self.unparsed = frozenset(mendable.outgrown), frozenset(mendable.unparsed)
        model, self.sampling, self.validation = settings.model, sampling, validation
        self.run_id = settings.run
        self._settings, *self._earlier = (
            settings_key(model, kwargs, self.sampling.seed, settings.epoch)
            for kwargs in (model.template_kwargs, *settings.earlier_kwargs)
        )

    def key(self, prompt: Prompt, turn: int, parent: Generation | None, sample: int, resample: int) -> str:
        return generation_key(self._settings, prompt.script, turn, parent.id if parent else None, sample, resample)

    def earlier_keys(
        self, prompt: Prompt, turn: int, parent: Generation | None, sample: int, resample: int
    ) -> list[str]:
        """The same request's keys under template arguments that the data set had before."""
        parent_id = parent.id if parent else None
        return [generation_key(each, prompt.script, turn, parent_id, sample, resample) for each in self._earlier]

    def reasons(self, faults: Sequence[str]) -> tuple[str, ...]:
        return tuple(fault for fault in faults if self.validation.policy(fault) != "keep") if faults else ()


def advance(
    prompt: Prompt, sample: int, lookup: Lookup, rules: Rules, decided: Sequence[str] = ()
) -> Request | Finished:
    """Given the records so far: the next request, or the records that make up the conversation.

    Of rival replies to one request, the earliest counts whose conversation is finished, and else the earliest. So one
    that arrives late, from a spool, can't undo finished work. `decided` is for the search itself.
    """
    contested: list[str] = []
    step = _follow(prompt, sample, lookup, rules, contested)
    if isinstance(step, Request):
        for loser in reversed([id_ for id_ in contested if id_ not in decided]):
            earlier = contested[: contested.index(loser)]
            other = advance(prompt, sample, partial(_without, loser, lookup), rules, earlier)
            if isinstance(other, Finished):
                return other
    return step


def _without(record_id: str, lookup: Lookup, key: str) -> list[Generation]:
    return [record for record in lookup(key) if record.id != record_id]


def _follow(prompt: Prompt, sample: int, lookup: Lookup, rules: Rules, contested: list[str]) -> Request | Finished:
    """By the earliest replies. Adds to `contested` each of them that has a rival."""
    chosen: list[Generation] = []
    parent, resampled = None, 0
    for turn, follow_up in enumerate((*prompt.script.follow_ups, None)):
        for resample in range(rules.validation.resamples + 1):
            key = rules.key(prompt, turn, parent, sample, resample)
            records = lookup(key)
            for earlier in rules.earlier_keys(prompt, turn, parent, sample, resample):
                records = [*records, *lookup(earlier)]
            standing, wants_more = _standing(records, rules, contested)
            if standing is None or wants_more:
                return Request(key, turn, parent, standing, again=bool(resample or records))
            record = _within_bounds(standing, rules)
            reasons = rules.reasons(record.faults)
            if not record.output_tokens or not reasons:
                break
        resampled += resample
        if record.finish_reason == "no_room" and chosen:
            return Finished(chosen, "too_long", resampled)
        if record.finish_reason == "unrenderable":
            return Finished(chosen, "unrenderable", resampled)
        chosen.append(record)
        if reasons or (follow_up and record.finish_reason != "stop"):
            return Finished(chosen, "failed_check", resampled)
        if follow_up and sorted(record.calls) != sorted(follow_up.calls):
            return Finished(chosen, "tool_mismatch", resampled)
        parent = record
    return Finished(chosen, "complete", resampled)


def rows_of(prompt: Prompt, sample: int, finished: Finished, rules: Rules) -> list[Verdict]:
    """A sound turn whose prompt extends the previous turn's ids joins that turn's row."""
    rows: list[Verdict] = []
    for turn, record in enumerate(finished.records):
        merges = record.extends_parent and not rules.reasons(record.faults)
        rows.append(_row(prompt, turn, sample, record, rows.pop() if merges else None, rules))
    return rows


def _standing(records: Sequence[Generation], rules: Rules, contested: list[str]) -> tuple[Generation | None, bool]:
    """The record that counts for a key, and whether this run's servers can add to it."""
    if not records:
        return None, False
    if len(records) == 1 and records[0].finish_reason == "stop" and not (records[0].continues or rules.unparsed):
        return records[0], False  # nearly always
    ordered = sorted(records, key=lambda record: (record.created, record.id))
    replies = [record for record in ordered if record.output_tokens]
    # A failed request holds for one run, and a prompt without room for as long as it has none.
    setbacks = [
        record
        for record in ordered
        if (record.finish_reason == "failed" and record.run == rules.run_id)
        or (record.finish_reason == "no_room" and not rules.sampling.cap(record.prompt_tokens))
        or record.finish_reason == "unrenderable"
    ]
    best = None
    while later := [r for r in replies if r.continues == (best.id if best else None)]:
        best = later[0]
        contested += [best.id] * (len(later) > 1)
    setback = next((r for r in setbacks if r.continues == (best.id if best else None)), None)
    if best is None:
        return setback, False
    cap = rules.sampling.cap(best.prompt_tokens)
    has_room = cap > best.cap or (cap > best.output_tokens and best.session in rules.outgrown)
    if best.finish_reason == "loop":
        return best, "repetition" not in rules.reasons(best.faults) and setback is None
    if best.finish_reason == "stop":  # its ids are whole, so going on from them only parses its calls
        return best, "tool_call_invalid" in best.faults and best.session in rules.unparsed and setback is None
    return best, best.finish_reason == "length" and has_room and setback is None


def _within_bounds(record: Generation, rules: Rules) -> Generation:
    """The record as it would be had max_total_tokens always been what it is now."""
    limit = rules.sampling.max_total_tokens
    if limit is None or not record.output_tokens or record.prompt_tokens + record.output_tokens <= limit:
        return record
    room = limit - record.prompt_tokens if rules.sampling.cap(record.prompt_tokens) else 0
    return msgspec.structs.replace(
        record,
        finish_reason="length" if room else "no_room",
        output_tokens=room,
        reasoning_tokens=min(record.reasoning_tokens, room),
        faults=("truncated",) if room else ("request_failed",),
        calls=(),
    )


def _row(prompt: Prompt, turn: int, sample: int, record: Generation, earlier: Verdict | None, rules: Rules) -> Verdict:
    length = record.prompt_tokens + record.output_tokens
    generated = record.output_tokens + (earlier.output_tokens if earlier else 0)
    return Verdict(
        id=row_id(prompt.id, sample, turn),
        conversation_id=prompt.id,
        source=prompt.source,
        source_id=prompt.source_id,
        turn=turn,
        sample=sample,
        record=record.id,
        file=record.file,
        spans=(*(earlier.spans if earlier else ()), record.prompt_tokens, length),
        finish_reason=record.finish_reason.replace("loop", "length") if record.output_tokens else "failed",
        prompt_tokens=length - generated,
        output_tokens=generated,
        reasoning_tokens=record.reasoning_tokens + (earlier.reasoning_tokens if earlier else 0),
        faults=tuple(dict.fromkeys((*earlier.faults, *record.faults))) if earlier else record.faults,
        reasons=rules.reasons(record.faults),
    )


def next_messages(reply: Message, follow_up: FollowUp) -> tuple[Message, ...]:
    """The model's reply and what follows it, with each recorded result matched to a call by its name."""
    unused = list(zip(follow_up.calls, follow_up.messages, strict=False))
    results = []
    for call in reply.tool_calls:
        _, result = unused.pop(next(i for i, (name, _) in enumerate(unused) if name == call.name))
        results.append(Message("tool", result.content, tool_call_id=call.id))
    return (reply, *results, *follow_up.messages[len(follow_up.calls) :])
