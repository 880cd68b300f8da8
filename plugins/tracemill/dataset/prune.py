"""Housekeeping: remove old versions and scratch files, and never what is in use."""

import time
from collections import defaultdict
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass, field

from tracemill import home
from tracemill.dataset.imports import all_imports
from tracemill.dataset.runs.folder import RUNS, RunFolder
from tracemill.dataset.runs.results import Outcome, Plan, Staged, Validation
from tracemill.dataset.state import DATASET, DatasetState
from tracemill.dataset.versions.kept_faults import kept_faults_key
from tracemill.dataset.versions.manifest import (
    COUNTS,
    LATEST,
    LISTINGS,
    PUBLISHING,
    SHARED,
    File,
    Latest,
    Uses,
    derived_keys,
    shared_key,
    uses_key,
)
from tracemill.dataset.versions.reader import Version, all_versions, successor
from tracemill.errors import UsageError, suggestion
from tracemill.recipe.connections import Connections
from tracemill.recipe.schema import Recipe, Retention
from tracemill.storage import Storage, documents, open_storage
from tracemill.storage.hold import Holder, KeptOut, runs_kept_out
from tracemill.wording import counted

# What was written this recently may belong to a step that has not yet recorded its use of it.
QUIET_SECONDS = 24 * 3600


@dataclass
class _Pruning:
    kept_versions: list[str]
    unfinished_runs: list[str]
    doomed: dict[str, dict[str, int]] = field(default_factory=dict)  # sizes by key, by what they are
    unused_generation_bytes: int = 0

    def apply(self, storage: Storage) -> None:
        keys = [key for files in self.doomed.values() for key in files]
        # Manifests first: a version that is half deleted must not look whole.
        storage.delete([key for key in keys if key.endswith("/manifest.json")])
        storage.delete(keys)


class _Tree:
    """One listing of all the data set's files."""

    def __init__(self, storage: Storage) -> None:
        self.entries = storage.list("")

    def groups(self, prefix: str, depth: int = 1) -> dict[str, list[str]]:
        """The keys below a prefix, by their next `depth` path segments."""
        groups = defaultdict(list)
        for key in self.entries:
            if key.startswith(prefix):
                groups["/".join(key.removeprefix(prefix).split("/")[:depth])].append(key)
        return dict(groups)

    def has_run_file(self, run: str, name: str) -> bool:
        return f"{RUNS}/{run}/{name}" in self.entries

    def quiet(self, keys: list[str]) -> bool:
        return all(time.time() - self.entries[key].modified > QUIET_SECONDS for key in keys)


def prune(recipe: Recipe, connections: Connections, apply: bool, generations: bool, keep: int | None = None) -> str:
    """Returns an account of what was removed, or would be."""
    storage = open_storage(recipe.uri, recipe.output.connection, connections)
    retention = recipe.retention.model_copy(update={"keep": keep} if keep else {})
    if not storage.exists(DATASET) and not storage.exists(LATEST):
        return "Keeping versions: none is published\nNothing to remove."
    with runs_kept_out(storage, "prune") if apply else nullcontext(KeptOut(storage, rival=None)) as kept_out:
        pruning = _plan(kept_out.storage, retention, generations, beside_a_run=kept_out.rival is not None)
        if apply:
            pruning.apply(kept_out.storage)
            kept_out.storage.sweep()
            home.sweep()
    return _account(pruning, kept_out.rival, apply=apply, generations=generations)


def _account(pruning: _Pruning, rival: Holder | None, *, apply: bool, generations: bool) -> str:
    lines = [f"Keeping versions: {', '.join(pruning.kept_versions) or 'none is published'}"]
    if pruning.unfinished_runs:
        lines.append(f"Keeping what these unfinished runs use: {', '.join(pruning.unfinished_runs)}")
    if rival:
        lines.append(f"{rival.name} is under way, so all generations and staged sources stay. Prune again after it.")
    verb = "Removed" if apply else "Would remove"
    for what, sizes in pruning.doomed.items():
        lines.append(f"{verb} {what}: {counted(len(sizes), 'file')}, {_size(sum(sizes.values()))}")
    if pruning.unused_generation_bytes and not generations:
        lines.append(
            f"Keeping {_size(pruning.unused_generation_bytes)} of unused generations; --generations removes them."
        )
    if not pruning.doomed:
        lines.append("Nothing to remove.")
    elif not apply:
        lines.append("This was a dry run. Add --apply to remove them.")
    return "\n".join(lines)


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB"


def _plan(storage: Storage, retention: Retention, generations: bool, beside_a_run: bool) -> _Pruning:
    """Changes nothing. Paid generations are doomed only with `generations`, and only where nothing kept uses them."""
    tree = _Tree(storage)
    versions = tree.groups("versions/")
    runs = tree.groups(f"{RUNS}/")
    whole = [name for name in versions if f"versions/{name}/manifest.json" in tree.entries]
    kept = _kept_versions(storage, retention, whole)
    unfinished = _unfinished(storage, tree, runs)
    live_runs = set(unfinished)
    if current := DatasetState(storage).notes().current_run:
        live_runs.add(current)
    pruning = _Pruning(sorted(kept), unfinished)
    opened = all_versions(storage)
    staying = [file for version in opened if version.name in kept for file in version.manifest.files]
    links = set() if storage.remote else _links_to(staying, opened)

    def doom(what: str, keys: list[str]) -> None:
        for key in keys:
            pruning.doomed.setdefault(what, {})[key] = 0 if key in links else tree.entries[key].size

    for name, keys in versions.items():
        if name in whole and name not in kept:
            own = (*keys, uses_key(name), kept_faults_key(name))
            doom(f"version {name}", [key for key in own if key in tree.entries])
        elif name not in whole and tree.quiet(keys):
            doom("unfinished versions", keys)
    for run, keys in runs.items():
        if run not in live_runs and tree.quiet(keys):
            doom("plans of old runs", keys)
    if beside_a_run:
        return pruning
    if not unfinished:
        doom("files that only old versions used", _unused_shared_files(tree, staying, opened))
        for keys in filter(tree.quiet, tree.groups(f"{PUBLISHING}/").values()):
            doom("unfinished versions", keys)
    if all(tree.has_run_file(run, "plan.json") for run in unfinished):  # else one may be staging
        going = pruning.doomed.get("plans of old runs", {})
        doom("staged copies of old sources", _unused_staged_files(storage, tree, going))
    spendings = [version.manifest.spending for version in opened if version.name in kept]
    has_waiting = any(spending and spending.unfinished for spending in spendings)
    unused = _unused_generations(storage, tree, kept, live_runs, has_waiting=has_waiting)
    pruning.unused_generation_bytes = sum(tree.entries[key].size for key in unused)
    if generations:
        doom("generations that nothing kept uses", unused)
    return pruning


def _kept_versions(storage: Storage, retention: Retention, whole: list[str]) -> set[str]:
    """The newest versions, the pinned ones, and the one that `latest.json` names."""
    kept = set(whole[-retention.keep :])
    for name in filter(None, (successor(storage, name) for name in retention.pinned)):
        if name not in whole:
            raise UsageError(f"retention.pinned: there is no version {name}. {suggestion(name, whole, fallback='')}")
        kept.add(name)
    if latest := documents.read(storage, LATEST, Latest):
        kept.add(latest.version)
    return kept


def _links_to(staying: list[File], versions: list[Version]) -> set[str]:
    """In a folder these keys are hard links to files that stay, so deleting them frees nothing."""
    checksums = {file.sha256 for file in staying}
    return {
        version.key(file)
        for version in versions
        for file in version.manifest.files
        if file.content and file.sha256 in checksums
    }


def _unused_shared_files(tree: _Tree, staying: list[File], versions: list[Version]) -> list[str]:
    """Shared files, token counts and listings that no kept version needs."""
    needed = {key for file in staying for key in derived_keys(file)}
    needed |= {shared_key(file) for file in staying if file.shared}
    files = [file for version in versions for file in version.manifest.files]
    published = {key for file in files for key in (*derived_keys(file), shared_key(file))}
    folders = (f"{SHARED}/", f"{COUNTS}/", f"{LISTINGS}/")
    unneeded = (key for key in tree.entries if key.startswith(folders) and key not in needed)
    return [key for key in unneeded if key in published or tree.quiet([key])]


def _unused_staged_files(storage: Storage, tree: _Tree, going: Collection[str]) -> list[str]:
    """The staged sources that no run refers to, once the runs' files in `going` are gone."""
    used = set()
    for run, keys in tree.groups(f"{RUNS}/").items():
        pins = [key for key in keys if key.startswith(f"{RUNS}/{run}/staged/") and key not in going]
        for staged in documents.read_all(storage, pins, Staged):
            used.add("/".join(staged.parts[0].split("/")[2:4]))  # work/staged/<source>/<fingerprint>/...
    unused = []
    for folder, keys in tree.groups("work/staged/", 2).items():
        if folder not in used and tree.quiet(keys):
            unused += keys
            if (judgements := f"work/findings/own/{folder}.json") in tree.entries:
                unused.append(judgements)
    return unused


def _unfinished(storage: Storage, tree: _Tree, runs: dict[str, list[str]]) -> list[str]:
    """The runs with no outcome, except the quiet ones that a complete run has followed."""

    def complete(run: str) -> bool:
        validation = RunFolder(storage, run).read("validation.json", Validation)
        outcome = RunFolder(storage, run).read("outcome.json", Outcome)
        return bool(outcome and outcome.kind != "trial" and validation and not validation.total.pending)

    def last_write(run: str) -> float:
        return max(tree.entries[key].modified for key in runs[run])

    last_complete = next((run for run in sorted(runs, key=last_write, reverse=True) if complete(run)), None)

    def is_over(run: str) -> bool:
        was_followed = last_complete is not None and last_write(run) < last_write(last_complete)
        return was_followed and tree.quiet(runs[run])

    return [run for run in runs if not tree.has_run_file(run, "outcome.json") and not is_over(run)]


def _unused_generations(
    storage: Storage, tree: _Tree, versions: set[str], runs: set[str], *, has_waiting: bool
) -> list[str]:
    """The journal files that these versions and runs don't use. A chunk stays whole while any of it is used.

    `has_waiting`: one of the versions has left parts of replies for a later run.
    """
    used: set[str] = set()
    all_complete = not has_waiting
    for version in versions:
        uses = documents.read(storage, uses_key(version), Uses)
        if uses is None:
            return []  # the version may use any of them
        used.update(uses.journals)
    for run in runs:
        finished = tree.has_run_file(run, "outcome.json")
        if finished and (validation := RunFolder(storage, run).read("validation.json", Validation)):
            used.update(validation.journals)
            # A reply that waits for a tool parser is not pending: its row is quarantined until the next run.
            if validation.total.pending or (validation.spending and validation.spending.unfinished):
                all_complete = False
        elif plan := RunFolder(storage, run).read("plan.json", Plan):
            used.update(plan.journals)
            all_complete = False
        else:
            return []  # the run has yet to plan, and may then use any of them
    unused = [key for key in tree.entries if key.startswith("work/damaged/")]
    if all_complete:  # then what is left of unfinished replies is for prompts or settings that the recipe has dropped
        unused += [key for key in tree.entries if key.startswith("work/unfinished/") and tree.quiet([key])]
    runs = runs | {session.run for session in all_imports(storage)}  # these may be waiting for their first run
    for folder, keys in tree.groups("work/journal/", 2).items():
        if folder.split("/")[0] not in runs and used.isdisjoint(keys):
            unused += keys
            if (judgements := f"work/findings/own/{folder}.json") in tree.entries:
                unused.append(judgements)
    return unused
