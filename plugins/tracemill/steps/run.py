"""The run that a step is given, and the contract between them.

A step is a function `step(run, *arguments)`. It reads its input from storage and leaves its result there, so it can be
repeated, on any host, and then does only what is missing. If it waits for anything, it ends within seconds once
`run.stop` is set. Its expected failures are TracemillErrors. Airflow's operators and `tracemill run` both call it
through `perform`, which first waits until no other run is working on the data set.
"""

import copy
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import msgspec

from tracemill.client.pool.limits import Reading
from tracemill.client.reply.growing import Arrival
from tracemill.client.sessions import Sessions
from tracemill.dataset.conversation import Rules
from tracemill.dataset.runs.closing import BudgetWatch
from tracemill.dataset.runs.folder import RunFolder, RunRef
from tracemill.dataset.runs.progress import tell_of_wait
from tracemill.dataset.runs.results import Mendable, Staged
from tracemill.dataset.runs.settings import Settings, read_settings, require_runnable
from tracemill.dataset.state import DatasetState
from tracemill.errors import FatalError, Stopped
from tracemill.launch.agent.folder import State
from tracemill.launch.host_refs import host_refs_of, release_servers
from tracemill.launch.remote_model import fetch_copies
from tracemill.launch.servers import Servers
from tracemill.model.chat import Chat
from tracemill.model.spec import Mode
from tracemill.quality.checker import BuiltInChecks
from tracemill.quality.checks import CHECKS
from tracemill.quality.judge import Judge
from tracemill.recipe import Recipe
from tracemill.recipe.connections import Connections
from tracemill.recipe.secrets import Secrets, with_secrets
from tracemill.storage import Storage, documents, open_storage
from tracemill.storage.hold import Hold, live_holder

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True)
class Observer:
    """Someone in this process who measures the run's chunks, and may have them pause."""

    note: Callable[[int, Sequence[Reading], Sequence[Arrival], float], None]  # a chunk's index, news and the time
    note_server: Callable[[str, State | None], None]  # see `Servers`
    piece_seconds: float  # the most between a reply's pieces
    pause: threading.Event = field(default_factory=threading.Event)


class Run:
    """Everything about one run. A step takes it apart, and hands the code below only what that needs."""

    def __init__(self, storage: Storage, settings: Settings, connections: Connections) -> None:
        self.settings = settings
        self.connections = connections
        self.id = settings.run
        self.hold = Hold(storage, self.id, trial=bool(settings.trial))
        self.storage = self.hold.storage
        self.folder = RunFolder(self.storage, self.id)
        self.recipe = Recipe.model_validate(settings.recipe)
        self.secrets: Secrets = {}
        self.stop = threading.Event()
        self.observer: Observer | None = None

    @classmethod
    def open(cls, ref: RunRef, connections: Connections) -> Self:
        storage = open_storage(ref["uri"], ref["connection"], connections)
        settings = read_settings(RunFolder(storage, ref["run"]))
        if settings is None:
            raise FatalError(
                f"Run {ref['run']} is not in {ref['uri']} as seen from {os.uname().nodename}. If workers are on "
                "several hosts, output.uri must be S3 or a folder that they all mount."
            )
        return cls(storage, settings, connections)

    def reveal(self, secrets: Secrets) -> Self:
        """Staging and launching need the values that the settings withhold."""
        self.secrets = secrets
        self.recipe = with_secrets(self.settings.recipe, secrets)
        return self

    def under(self, stored_recipe: dict[str, Any], observer: Observer) -> Self:
        """The same run with another launch, and with a `stop` of its own. Nothing of that is stored."""
        other = copy.copy(self)
        other.recipe = with_secrets(stored_recipe, self.secrets)
        other.stop = threading.Event()
        other.observer = observer
        return other

    def change_recipe(self, stored_recipe: dict[str, Any]) -> None:
        """For all later steps. The change must not touch what was staged or planned."""
        self.settings = msgspec.structs.replace(self.settings, recipe=stored_recipe)
        self.folder.write("settings.json", self.settings)
        self.reveal(self.secrets)

    @property
    def is_paused(self) -> bool:
        return self.observer is not None and self.observer.pause.is_set()

    @property
    def ref(self) -> RunRef:
        return RunRef(uri=self.recipe.uri, connection=self.recipe.output.connection, run=self.id)

    @cached_property
    def hub_token(self) -> str | None:
        return self.connections.secret(self.recipe.hub_connection)

    @cached_property
    def chat(self) -> Chat:
        fetch_copies(self.settings.model, self.storage)
        return Chat(self.settings.model, self.hub_token)

    def add_modes(self, source: str, by_arguments: dict[str, Mode]) -> None:
        """Store with the settings the modes that a source's rows ask for, so that every later step has them."""

        def added(stored: Settings | None) -> Settings:
            return (stored or self.settings).with_modes(source, by_arguments)

        self.settings = documents.update(self.storage, self.folder.key("settings.json"), Settings, added)
        self.chat = self.chat.under(self.settings.model)
        for made_by_mode in ("built_in_checks", "judge"):
            vars(self).pop(made_by_mode, None)

    def rules(self, mendable: Mendable) -> dict[str, Rules]:
        """By source."""
        return {source.label: Rules(self.settings, self.recipe, source, mendable) for source in self.recipe.sources}

    @cached_property
    def built_in_checks(self) -> dict[str, BuiltInChecks]:
        """By mode."""
        modes = [mode for source in self.recipe.sources for mode in self.settings.modes_of(source.label)]
        return {mode: BuiltInChecks(self.settings, mode, lambda: self.chat) for mode in modes}

    @cached_property
    def judge(self) -> Judge:
        return Judge(self.recipe, self.built_in_checks)

    def servers(self, owner: str | None = None) -> Servers:
        """The caller has to close the servers."""
        if self.recipe.server.launch:
            fetch_copies(self.settings.model, self.storage)
        tell = partial(tell_of_wait, self.folder)
        job = self.id if self.settings.tune_seconds else None
        note = self.observer.note_server if self.observer else None
        model = self.settings.model
        return Servers(self.recipe, model, self.connections, self.hub_token, owner, tell, job=job, note=note)

    def release_servers(self, keep_jobs: bool = False) -> None:
        release_servers(self.recipe.uri, host_refs_of(self.recipe.server.launch), self.connections, keep_jobs)

    def sessions(self) -> Sessions:
        return Sessions(self.folder, self.recipe, self.settings.model, lambda: self.chat)

    def budget(self, chunk: int | None = None) -> BudgetWatch:
        return BudgetWatch(self.folder, self.recipe.budget, self.settings.started, chunk)

    def version_folder(self, version: str) -> str:
        """A trial's rows stay with its run, out of readers' sight."""
        return self.folder.key(f"trial-{version}") if self.settings.trial else f"versions/{version}"

    def staged(self) -> list[Staged]:
        return [self.folder.require(f"staged/{source.label}.json", Staged) for source in self.recipe.sources]


def perform(step: Callable[Concatenate[Run, P], R], run: Run, *arguments: P.args, **options: P.kwargs) -> R:
    if run.stop.is_set():
        raise Stopped
    require_runnable(run.settings, CHECKS)
    with run.hold.kept(run.stop):
        return step(run, *arguments, **options)


def trial_under_way(storage: Storage, connections: Connections) -> Run | None:
    holder = live_holder(storage, trial=True)
    settings = read_settings(RunFolder(storage, holder.name)) if holder and holder.name else None
    return Run(storage, settings, connections) if settings else None


def current_run(storage: Storage, connections: Connections) -> Run | None:
    """The run that `status` and `finish` mean: a full one that has not ended, else whichever began last."""
    notes = DatasetState(storage).notes()
    holder = live_holder(storage)
    runs = []
    for run_id in (holder.name if holder else None, notes.current_run, notes.last_trial):
        if run_id and (settings := read_settings(RunFolder(storage, run_id))):
            runs.append(Run(storage, settings, connections))
    for run in runs:
        if not run.settings.trial and not storage.exists(run.folder.key("outcome.json")):
            return run
    return max(runs, key=lambda run: run.settings.started, default=None)
