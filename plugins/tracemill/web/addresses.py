"""From a page's address to what it shows. An address that leads nowhere says why, and where to go instead."""

import re
from collections.abc import Mapping

from tracemill.dataset.runs.folder import RunFolder
from tracemill.dataset.runs.results import Outcome
from tracemill.dataset.runs.settings import Settings, read_settings
from tracemill.dataset.versions.reader import Version, latest_version, read_version, successor, version_at
from tracemill.errors import UsageError
from tracemill.storage import Storage
from tracemill.web.rows.sets import RowSet, rows_of_run, rows_of_version, rows_that_differ

Query = Mapping[str, str]


class NotHere(UsageError):
    def __init__(self, why: str, ways: Mapping[str, Query] | None = None, status: int = 404) -> None:
        """`ways`: the addresses of pages that may do instead, by their links' texts."""
        super().__init__(why)
        self.ways = ways or {}
        self.status = status


class Address:
    def __init__(self, storage: Storage, query: Query) -> None:
        self.storage = storage
        self.query = query
        self.detours: list[str] = []  # a sentence on each withdrawn version whose replacement was opened

    def without(self, *names: str) -> dict[str, str]:
        return {name: value for name, value in self.query.items() if name not in names}

    def version(self, field: str = "version") -> Version:
        """The version that a field of the query names. An empty field means the latest."""
        name = self.query.get(field) or "latest"
        if name == "latest":
            if latest := latest_version(self.storage):
                return latest
            raise NotHere("Nothing is published yet.")
        in_latest = {"The same in the latest version": {**self.query, field: "latest"}}
        if _is_safe_in_a_path(name):
            if version := read_version(self.storage, name):
                return version
            heir = successor(self.storage, name)
            if heir != name:
                withdrawn = f"Version {name} was withdrawn by `tracemill forget`"
                if heir and (version := read_version(self.storage, heir)):
                    self.detours.append(f"{withdrawn}. This is its replacement, {heir}, which has its other rows.")
                    return version
                fate = f"its replacement, {heir}, has been pruned" if heir else "had no other rows to train on"
                raise NotHere(f"{withdrawn}, and {fate}.", in_latest, status=410)
        raise NotHere(f"There is no version {name!r}. It may have been pruned.", in_latest)

    def run(self, field: str = "run") -> tuple[RunFolder, Settings]:
        name = self.query.get(field, "")
        folder = RunFolder(self.storage, name)
        settings = read_settings(folder) if _is_safe_in_a_path(name) else None
        if settings is None:
            raise NotHere(f"There is no run {name!r}. It may have been pruned.", self._in_the_latest(field))
        return folder, settings

    def row_set(self) -> RowSet:
        if "run" in self.query:
            return rows_of_run(*self.run())
        if "trial" in self.query:
            return rows_of_version(self._trial(), address={"trial": self.query["trial"]})
        if "old" in self.query:
            return rows_that_differ(self.version("old"), self.version("new"))
        version = self.version()
        return rows_of_version(version, address={"version": version.name})

    def _trial(self) -> Version:
        """A trial's rows are laid out like a version, in the folder of its run."""
        folder, _ = self.run("trial")
        outcome = folder.read("outcome.json", Outcome)
        version = version_at(self.storage, f"{outcome.folder}/") if outcome and outcome.kind == "trial" else None
        if version is None:
            raise NotHere(
                f"Trial {folder.id} has no rows. It is unfinished, or `tracemill forget` or `prune` has removed them.",
                self._in_the_latest("trial"),
            )
        return version

    def _in_the_latest(self, field: str) -> dict[str, Query]:
        return {"The rows of the latest version": self.without(field) | {"view": "rows", "version": "latest"}}


def _is_safe_in_a_path(name: str) -> bool:
    return bool(re.fullmatch("[A-Za-z0-9][A-Za-z0-9_-]{0,99}", name))
