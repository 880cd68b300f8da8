"""Which of a folder's files make up the split that a source asks for."""

import logging
import re
from typing import NamedTuple

from tracemill.errors import UsageError
from tracemill.recipe import Source
from tracemill.recipe.presets import PRESETS
from tracemill.wording import counted

log = logging.getLogger(__name__)

EVERY_SPLIT = "all"
_WORDS = {
    "train": ("train", "training", "trainset"),
    "validation": ("validation", "valid", "val", "dev", "valset", "devset"),
    "test": ("test", "testing", "eval", "evaluation", "testset", "holdout", "heldout"),
}
_SURELY_A_SPLIT = re.compile(
    r"(^|/)(test|val|dev|eval|holdout|heldout)|[-_.](test|validation)([-_.\d]|of)*(/|\.|$)", re.I
)


class Chosen(NamedTuple):
    names: list[str]  # of the files to read
    has_split: bool  # the names have settled the split. If not, a `split` column has to.


def split_named(word: str) -> str:
    """The usual name of a split: `dev` and `val` are `validation`."""
    return next((split for split, words in _WORDS.items() if word.lower() in words), word.lower())


def is_split(word: str) -> bool:
    return split_named(word) in _WORDS


def kind_of(split: str) -> str:
    """`train`, `validation` or `test`. A split whose name doesn't tell, such as `chat`, is for training."""
    return min(_splits(split), default="train")


def _mentions(name: str, word: str) -> bool:
    return bool(re.search(rf"(?<![a-z]){re.escape(word.lower())}(?![a-z])", name.lower()))


def _splits(name: str) -> set[str]:
    """The splits that a file's name tells of. Its folder comes first: `test/train_timetables.csv` is a test file."""
    for part in name.split("/"):
        if found := {split for split, words in _WORDS.items() if any(_mentions(part, word) for word in words)}:
            return found
    return set()


def of_split(names: list[str], source: Source, benchmark: bool) -> Chosen:
    if source.split == EVERY_SPLIT:
        return Chosen(names, has_split=True)
    if source.split is not None:
        return _of_named_split(names, source.split, source.label)
    usual = PRESETS[source.preset].split if source.preset and not benchmark else "train"
    if usual != "train" and (own := [name for name in names if _mentions(name, usual)]):
        return Chosen(own, has_split=True)
    return _of_default_split(names, source.label, benchmark)


def _of_named_split(names: list[str], wanted: str, label: str) -> Chosen:
    splits = {name: _splits(name) for name in names}
    allowed = {split_named(wanted), *_splits(wanted)}
    exact = [name for name in names if _mentions(name, wanted) and splits[name] <= allowed]
    if chosen := exact or [name for name in names if splits[name] == {split_named(wanted)}]:
        return Chosen(chosen, has_split=True)
    if present := _present(splits):
        raise UsageError(f"Source {label} has no split {wanted!r}. Set `split` to one of: {', '.join(present)}.")
    return Chosen(names, has_split=False)


def _of_default_split(names: list[str], label: str, benchmark: bool) -> Chosen:
    """A source means its training split. A benchmark means all its files, unless some of them are for training."""
    splits = {name: _splits(name) for name in names}
    has_train = "train" in _present(splits)
    if not has_train:  # then `web_dev` and `unit_test_ideas` are more likely topics
        splits = {name: found if _SURELY_A_SPLIT.search(name) else set() for name, found in splits.items()}
    present = _present(splits)
    are_all_alike = len({frozenset(found) for found in splits.values()}) == 1
    if are_all_alike or present == ["train"]:
        return Chosen(names, has_split=bool(present))
    if benchmark and not has_train:
        return Chosen(names, has_split=True)
    held_out = [name for name in names if splits[name] - {"train"}]
    if benchmark or not has_train:
        raise UsageError(
            f"Source {label} has files of several splits, such as {held_out[0]}. Set `split` to one of: "
            f"{', '.join(present)}; or `split: {EVERY_SPLIT}` to read every file."
        )
    more = f" or {counted(len(held_out) - 1, 'more file')}" if len(held_out) > 1 else ""
    log.warning("%s: reading the training split, and not %s%s", label, held_out[0], more)
    return Chosen([name for name in names if splits[name] <= {"train"}], has_split=True)


def _present(splits: dict[str, set[str]]) -> list[str]:
    return sorted(set().union(*splits.values()))
