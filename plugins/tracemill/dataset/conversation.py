"""The one place that decides what a conversation needs next. Plan, generate and validate all ask here."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import msgspec

from tracemill.dataset.keys import generation_key, mode_tag, settings_key
from tracemill.dataset.records import Asked, FollowUp, Generation, Prompt
from tracemill.dataset.runs.results import Mendable
from tracemill.dataset.runs.settings import Settings
from tracemill.model.messages import Message
from tracemill.recipe import Recipe, Source

Lookup = Callable[[str, Asked], Sequence[Generation]]
Ending = Literal["complete", "failed_check", "tool_mismatch", "too_long", "unrenderable"]


class Request(msgspec.Struct, frozen=True, gc=False):
    key: str
    sample: int
    turn: int
    parent: Generation | None
    continues: Generation | None
    again: bool  # this turn has gone wrong before, so another failure says nothing about the server

    @property
    def seed(self) -> int:
        """One shared seed would correlate all replies. It has 31 bits, since a server may keep it in an int32."""
        return int(self.key[:8], 16) >> 1


class Finished(msgspec.Struct, frozen=True, gc=False):
    records: list[Generation]  # one for each turn
    ending: Ending
    resampled: int
    graded: Generation | None = None  # the last turn's first sound reply, which no resample has chosen for its score

    @property
    def score(self) -> float | None:
        return self.records[-1].score if self.ending == "complete" else None


class _Standing(msgspec.Struct, frozen=True, gc=False):
    """Where one request stands."""

    record: Generation | None  # the one that counts
    can_go_on: bool  # this run's servers can add to it


class Rules:
    """The settings that decide how one source's conversations go on."""

    def __init__(self, settings: Settings, recipe: Recipe, source: Source, mendable: Mendable) -> None:
        self.run_id = settings.run
        self.sampling = recipe.sampling_of(source)
        self.validation = recipe.validation
        self.keep = source.keep_replies
        self.mode = mode_tag(source)
        self.outgrown = frozenset(mendable.outgrown)
        self.unparsed = frozenset(mendable.unparsed)
        self._grade = source.grade
        # By mode: today's key, and then those under the data set's earlier template arguments.
        self.settings_keys = {name: self._keys_in(name, settings) for name in settings.modes_of(source.label)}

    def _keys_in(self, mode: str, settings: Settings) -> list[str]:
        model = settings.model.of(mode)
        all_kwargs = (model.template_kwargs, *settings.earlier_kwargs_of(mode))
        return [settings_key(model, kwargs, self.sampling.seed, settings.epoch) for kwargs in all_kwargs]

    def keys(self, asked: Asked, parent: Generation | None, resample: int) -> list[str]:
        """A request's key, and then those that it had under the data set's earlier template arguments."""
        parent_id = parent.id if parent else None
        return [
            generation_key(settings, asked.prompt.script, asked.turn, parent_id, asked.sample, resample)
            for settings in self.settings_keys[asked.prompt.mode]
        ]

    def first_key(self, prompt: Prompt) -> str:
        """Conversations that begin alike have the same first key."""
        return self.keys(Asked(prompt, sample=0, turn=0), parent=None, resample=0)[0]

    def reasons(self, faults: Sequence[str]) -> tuple[str, ...]:
        """Those of the faults for which the recipe quarantines a row."""
        return tuple(fault for fault in faults if self.validation.policy(fault) != "keep")

    def is_graded(self, record: Generation, asked: Asked) -> bool:
        """Whether the grader was given this reply, and a reference if it needs one. It may yet have no score."""
        if not self._grade or record.finish_reason != "stop" or not asked.is_last_turn:
            return False
        is_built_in_grader = isinstance(self._grade, str)
        return asked.prompt.reference is not None or not is_built_in_grader

    def tries_again(self, record: Generation, asked: Asked, resample: int) -> bool:
        """Whether this reply is to be replaced, after `resample` others have been."""
        if not record.output_tokens:
            return False
        is_faulty = bool(self.reasons(record.faults))
        if not is_faulty and not self.is_graded(record, asked):
            return False
        if self.keep and asked.is_last_turn and resample < self.keep.resamples:
            is_declined_by_users_grader = record.score is None and not isinstance(self._grade, str)
            return is_faulty or (not is_declined_by_users_grader and self.keep.is_low(record.score))
        return is_faulty and resample < self.validation.resamples


def advance_samples(prompt: Prompt, lookup: Lookup, rules: Rules) -> list[Request | Finished]:
    """`advance`, for each of the prompt's samples."""
    return [advance(prompt, sample, lookup, rules) for sample in range(rules.sampling.samples)]


def advance(
    prompt: Prompt, sample: int, lookup: Lookup, rules: Rules, decided: Sequence[str] = ()
) -> Request | Finished:
    """Given the records so far: the next request, or the records that make up the conversation.

    Of rival replies to one request, the earliest counts whose conversation is finished, and else the earliest. So a
    reply that arrives late, from a spool, can't undo finished work. That takes a search, in which `decided` has the
    ids of the records that are not to give way to their rivals.
    """
    contested: list[str] = []
    step = _follow(prompt, sample, lookup, rules, contested)
    if isinstance(step, Finished):
        return step
    for loser in reversed(contested):
        if loser in decided:
            continue
        before_it = contested[: contested.index(loser)]
        other = advance(prompt, sample, partial(_without, loser, lookup), rules, decided=before_it)
        if isinstance(other, Finished):
            return other
    return step


def _without(record_id: str, lookup: Lookup, key: str, asked: Asked) -> list[Generation]:
    return [record for record in lookup(key, asked) if record.id != record_id]


def _follow(prompt: Prompt, sample: int, lookup: Lookup, rules: Rules, contested: list[str]) -> Request | Finished:
    """Follow the conversation along its earliest replies. Adds to `contested` the id of each that has a rival."""
    chosen: list[Generation] = []
    graded = None
    resampled = 0
    for turn, follow_up in enumerate((*prompt.script.follow_ups, None)):
        asked = Asked(prompt, sample, turn)
        parent = chosen[-1] if chosen else None
        resample = 0
        while True:
            keys = rules.keys(asked, parent, resample)
            records = [record for key in keys for record in lookup(key, asked)]
            standing = _standing(records, rules, contested)
            if standing.record is None or standing.can_go_on:
                again = resample > 0 or bool(records)
                return Request(keys[0], sample=sample, turn=turn, parent=parent, continues=standing.record, again=again)
            record = _within_bounds(standing.record, rules)
            is_faulty = bool(rules.reasons(record.faults))
            if graded is None and not is_faulty and rules.is_graded(record, asked):
                graded = record
            if not rules.tries_again(record, asked, resample):
                break
            resample += 1
        resampled += resample
        if record.finish_reason == "no_room" and chosen:
            return Finished(chosen, "too_long", resampled)
        if record.finish_reason == "unrenderable":
            return Finished(chosen, "unrenderable", resampled)
        chosen.append(record)
        if is_faulty or (follow_up and record.finish_reason != "stop"):
            return Finished(chosen, "failed_check", resampled, graded)
        if follow_up and sorted(record.calls) != sorted(follow_up.calls):
            return Finished(chosen, "tool_mismatch", resampled)
    return Finished(chosen, "complete", resampled, graded)


def _standing(records: Sequence[Generation], rules: Rules, contested: list[str]) -> _Standing:
    """The earliest reply counts, or the last of the records that continue it. Without a reply, a setback counts."""
    by_predecessor: dict[str | None, list[Generation]] = {}
    for record in sorted(records, key=lambda record: (record.created, record.id)):
        by_predecessor.setdefault(record.continues, []).append(record)
    reply = None
    following = by_predecessor.get(None, [])
    while rivals := [record for record in following if record.output_tokens]:
        reply = rivals[0]
        if len(rivals) > 1:
            contested.append(reply.id)
        following = by_predecessor.get(reply.id, [])
    for record in following:
        if _is_setback(record, rules):
            return _Standing(reply or record, can_go_on=False)
    return _Standing(reply, can_go_on=reply is not None and _can_go_on(reply, rules))


def _is_setback(record: Generation, rules: Rules) -> bool:
    """Whether a record without a reply still keeps its request from being sent again."""
    if record.finish_reason == "failed":
        return record.run == rules.run_id
    if record.finish_reason == "no_room":
        return not rules.sampling.cap(record.prompt_tokens)
    return record.finish_reason == "unrenderable"


def _can_go_on(reply: Generation, rules: Rules) -> bool:
    """Whether this run's servers can add to the reply."""
    if reply.finish_reason == "stop":  # its ids are whole, so going on from them only parses its calls
        return "tool_call_invalid" in reply.faults and reply.session in rules.unparsed
    if reply.finish_reason == "loop":
        return "repetition" not in rules.reasons(reply.faults)
    if reply.finish_reason == "length":
        cap = rules.sampling.cap(reply.prompt_tokens)
        return cap > reply.cap or (cap > reply.output_tokens and reply.session in rules.outgrown)
    return False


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
        score=None,
    )


def next_messages(reply: Message, follow_up: FollowUp) -> tuple[Message, ...]:
    """The model's reply and what follows it, with each recorded result matched to a call by its name."""
    unused = list(zip(follow_up.calls, follow_up.messages, strict=False))
    results = []
    for call in reply.tool_calls:
        names = [name for name, _ in unused]
        _, result = unused.pop(names.index(call.name))
        results.append(Message("tool", result.content, tool_call_id=call.id))
    return (reply, *results, *follow_up.messages[len(follow_up.calls) :])
