"""All pages of one data set, chosen by a URL's query. Airflow's tabs and `tracemill browse` both serve these."""

import shlex
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from tracemill.dataset.evaluations import all_evaluations
from tracemill.dataset.state import DatasetState
from tracemill.dataset.versions.difference import settings_between
from tracemill.dataset.versions.history import read_history
from tracemill.dataset.versions.reader import Version
from tracemill.errors import FatalError, TracemillError
from tracemill.storage import Storage
from tracemill.web.addresses import Address, NotHere, Query
from tracemill.web.drafter_chart import drafter_chart
from tracemill.web.edits import edit_of
from tracemill.web.row_pages import list_page, row_page
from tracemill.web.rows.compared import Comparison
from tracemill.web.run_page import render_report
from tracemill.web.templating import render

# Servers draw these pages here. However many are asked for, memory stays bounded and the servers' own threads free.
PAGE_THREADS = ThreadPoolExecutor(3, "tracemill-pages")


class Response(NamedTuple):
    status: int
    html: str


@dataclass(frozen=True)
class DataSetPages:
    storage: Storage
    connection: str | None = None  # that the storage was opened with
    pinned: Sequence[str] | None = None  # the versions that today's recipe pins, where that can be read
    errors: Sequence[str] = ()  # for the top of the first page
    warnings: Sequence[str] = ()  # to go below the errors

    def respond(self, query: Query) -> Response:
        pages = {
            "versions": self._versions,
            "diff": _diff_page,
            "rows": list_page,
            "row": row_page,
            "run": _run_page,
            "report": _report_page,
        }
        name = query.get("view") or ("rows" if "version" in query else "versions")
        address = Address(self.storage, query)
        try:
            if name not in pages:
                raise NotHere(f"There is no page {name!r}.")
            return Response(200, pages[name](address))
        except TracemillError as error:
            if not isinstance(error, NotHere):
                error = NotHere(str(error), {"Try again": query}, status=502)
            return Response(error.status, render("error", detours=address.detours, why=str(error), ways=error.ways))

    def _versions(self, _: Address) -> str:
        history = read_history(self.storage, self.pinned)
        damaged = history.damaged
        try:
            notes = DatasetState(self.storage).notes()
            runs = {"The last full run": notes.current_run, "The last trial": notes.last_trial}
        except FatalError as error:
            damaged = list(dict.fromkeys([*damaged, str(error)]))
            runs = {}
        return render(
            "versions",
            uri=self.storage.uri,
            history=history,
            chart=drafter_chart(all_evaluations(self.storage)),
            runs=runs,
            pull_commands={entry.version.name: self._pull_command(entry.version) for entry in history.entries},
            errors=[*self.errors, *damaged],
            warnings=self.warnings,
        )

    def _pull_command(self, version: Version) -> str:
        exports = version.manifest.recipe["output"]["exports"]
        export = next(iter(exports), "speculators")
        started = version.name.partition("Z")[0][:15]  # to the second
        command = ["tracemill", "pull", version.uri, f"./{version.manifest.name}-{started}", "--export", export]
        if self.connection:
            command += ["--connection", self.connection]
        return shlex.join(command)


def _diff_page(address: Address) -> str:
    old = address.version("old")
    new = address.version("new")
    return render(
        "diff",
        detours=address.detours,
        old=old.manifest,
        new=new.manifest,
        rows=Comparison(old, new).difference,
        settings={name: edit_of(*pair) for name, pair in settings_between(old.manifest, new.manifest).items()},
    )


def _run_page(address: Address) -> str:
    return render_report(*address.run(), live=True)


def _report_page(address: Address) -> str:
    version = address.version()
    report = "".join(version.read(file).decode() for file in version.files("report.html"))
    return render("report", detours=address.detours, manifest=version.manifest, report=report)
