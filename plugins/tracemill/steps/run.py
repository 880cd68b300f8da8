"""The run that a step is given, and the contract between them.

A step is a function `step(run, *arguments)`. It reads its input from storage and leaves its result there, so it can be
repeated, on any host, and then does only what is missing. If it waits for anything, it ends within seconds once
`run.stop` is set. Its expected failures are TracemillErrors. Airflow's operators and `tracemill run` both call it
through `perform`.
"""

import os
import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import msgspec

from tracemill.dataset.conversation import Rules
from tracemill.dataset.journal.checker import Checker
from tracemill.dataset.runs.closing import BudgetWatch
from tracemill.dataset.runs.folder import RunFolder, RunRef
from tracemill.dataset.runs.results import Staged
from tracemill.dataset.runs.settings import Settings, read_settings
from tracemill.dataset.state import DATASET, Dataset
from tracemill.dataset.storage import Storage, documents, open_storage
from tracemill.errors import FatalError, Stopped
from tracemill.model.chat import Chat
from tracemill.recipe import Recipe
from tracemill.recipe.connections import Connections
from tracemill.servers.addresses import Servers
from tracemill.servers.sessions import Sessions

P = ParamSpec("P")
R = TypeVar("R")


class Run:
    """Everything about one run. A step takes it apart, and hands the code below only what that needs."""

    def __init__(self, storage: Storage, settings: Settings, connections: Connections) -> None:
        self.storage, self.settings, self.connections = storage, settings, connections
        self.id = settings.run
        self.folder = RunFolder(storage, self.id)
        self.recipe = Recipe.model_validate(settings.recipe)
        self.stop = threading.Event()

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

    @property
    def ref(self) -> RunRef:
        return RunRef(uri=self.recipe.uri, connection=self.recipe.output.connection, run=self.id)

    @cached_property
    def hub_token(self) -> str | None:
        return self.connections.secret(self.recipe.hub_connection)

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.settings.model, self.hub_token)

    def rules(self) -> Rules:
        return Rules(self.settings, self.recipe.sampling, self.recipe.validation)

    def checker(self) -> Checker:
        return Checker(self.settings, self.recipe.validation.custom, lambda: self.chat)

    def servers(self, owner: str | None = None) -> Servers:
        return Servers(self.recipe, self.settings.model, self.connections, self.hub_token, owner)

    def sessions(self) -> Sessions:
        return Sessions(self.folder, self.recipe, lambda: self.chat)

    def budget(self, chunk: int | None = None) -> BudgetWatch:
        return BudgetWatch(self.folder, self.recipe.budget, self.settings.started, chunk)

    def dataset(self) -> Dataset:
        return documents.read(self.storage, DATASET, Dataset) or self._new_dataset()

    def note(self, **facts: Any) -> None:
        """Tell later runs something, unless this is a trial or one has begun already."""
        if self.settings.trial:
            return

        def noted(stored: Dataset | None) -> Dataset:
            dataset = stored or self._new_dataset()
            return msgspec.structs.replace(dataset, **facts) if dataset.current_run == self.id else dataset

        documents.update(self.storage, DATASET, Dataset, noted)

    def _new_dataset(self) -> Dataset:
        settings = self.settings
        return Dataset(settings.model.date or settings.started.date().isoformat(), settings.epoch, current_run=self.id)

    def version_folder(self, version: str) -> str:
        """A trial's rows stay with its run, out of readers' sight."""
        return self.folder.key(f"trial-{version}") if self.settings.trial else f"versions/{version}"

    def staged(self) -> list[Staged]:
        return [self.folder.require(f"staged/{source.label}.json", Staged) for source in self.recipe.sources]


def perform(step: Callable[Concatenate[Run, P], R], run: Run, *arguments: P.args, **options: P.kwargs) -> R:
    if run.stop.is_set():
        raise Stopped
    return step(run, *arguments, **options)


def current_run(storage: Storage, connections: Connections) -> Run | None:
    """The run that began last."""
    dataset = documents.read(storage, DATASET, Dataset)
    if dataset is None or dataset.current_run is None:
        return None
    settings = read_settings(RunFolder(storage, dataset.current_run))
    return Run(storage, settings, connections) if settings else None
