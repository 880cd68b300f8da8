"""Find the selected prompts whose conversations storage can't finish."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracemill.dataset.conversation import Request, Rules, advance_samples
from tracemill.dataset.prompts import prompts_in
from tracemill.dataset.records import Asked, Generation, Prompt
from tracemill.quality.judged_records import JudgedRecords
from tracemill.storage import Storage
from tracemill.storage.tables import among, read_table

_ENTRY = np.dtype(
    [
        ("place", np.intp),
        ("conversation", np.uint64),
        ("first_key", np.uint64),
        ("source", np.intp),
        ("turns", np.intp),
        ("answered", np.intp),
        ("needs", np.intp),
    ]
)


@dataclass(frozen=True)
class Work:
    """The prompts that the run is to generate. Each array has an entry for each of them."""

    place: NDArray[np.intp]  # in the selection
    conversation: NDArray[np.uint64]  # a hash
    first_key: NDArray[np.uint64]  # a hash
    source: NDArray[np.intp]  # its number in the recipe
    turns: NDArray[np.intp]
    answered: NDArray[np.intp]  # characters of the source's own answers
    needs: NDArray[np.intp]  # an index into `journals`
    journals: list[tuple[str, ...]]  # sets of files that hold earlier records; the first is empty

    def without(self, prompts: Iterable[Prompt], rules: Mapping[str, Rules]) -> "Work":
        """Less these conversations, and those that begin like them."""
        pairs = [(int(prompt.id[:16], 16), _first_key(prompt, rules)) for prompt in prompts]
        conversations, first_keys = np.array(pairs, np.uint64).reshape(-1, 2).T
        stays = ~(among(self.conversation, conversations) | among(self.first_key, first_keys))
        return replace(self, **{name: getattr(self, name)[stays] for name in _ENTRY.names or ()})


@dataclass(frozen=True)
class Missing:
    work: Work
    fresh: Counter[str]  # by source, the prompts that have no reply that counts
    held_back: Counter[str]  # by source, the unfinished prompts that this run is not to generate
    has_wrong_prompts: bool  # some reply doesn't count because it answers a wrong prompt


class _Progress(NamedTuple):
    """How far storage has got with one prompt."""

    is_finished: bool
    files: set[str]  # that hold its records
    has_wrong_prompt: bool


def find_missing(
    storage: Storage,
    selection: list[str],
    records: JudgedRecords,
    rules: Mapping[str, Rules],
    generates: Callable[[str], bool],
) -> Missing:
    """`generates` says whether this run is to generate a source."""
    fresh = Counter[str]()
    held_back = Counter[str]()
    has_wrong_prompts = False
    source_numbers = {label: number for number, label in enumerate(rules)}
    journal_numbers: dict[tuple[str, ...], int] = {(): 0}
    parts = []
    start = 0
    for key in selection:
        table = read_table(storage, key)
        conversations = table["exact"].to_numpy()
        answered = table["answered"].to_numpy()
        entries = []
        for row, prompt in enumerate(prompts_in(table)):
            progress = _progress(prompt, records, rules[prompt.source])
            if progress.is_finished:
                continue
            if progress.has_wrong_prompt:
                has_wrong_prompts = True
            if progress.has_wrong_prompt or not progress.files:
                fresh[prompt.source] += 1
            if not generates(prompt.source):
                held_back[prompt.source] += 1
                continue
            first_key = _first_key(prompt, rules)
            turns = len(prompt.script.follow_ups) + 1
            needs = journal_numbers.setdefault(tuple(sorted(progress.files)), len(journal_numbers))
            source = source_numbers[prompt.source]
            entries.append((start + row, conversations[row], first_key, source, turns, answered[row], needs))
        parts.append(np.array(entries, _ENTRY))
        start += len(table)
    columns = np.concatenate(parts)
    work = Work(**{name: columns[name] for name in _ENTRY.names or ()}, journals=list(journal_numbers))
    return Missing(work=work, fresh=fresh, held_back=held_back, has_wrong_prompts=has_wrong_prompts)


def _first_key(prompt: Prompt, rules: Mapping[str, Rules]) -> int:
    return int(rules[prompt.source].first_key(prompt)[:16], 16)


def _progress(prompt: Prompt, records: JudgedRecords, rules: Rules) -> _Progress:
    keys = []
    files = set()

    def lookup(key: str, asked: Asked) -> list[Generation]:
        keys.append(key)
        found = records.lookup(key, asked)
        for record in found:
            files.add(record.file)
        return found

    steps = advance_samples(prompt, lookup, rules)
    return _Progress(
        is_finished=not any(isinstance(step, Request) for step in steps),
        files=files,
        has_wrong_prompt=not records.keys_with_wrong_prompts.isdisjoint(keys),
    )
