"""All pages of one data set, chosen by a URL's query. Airflow's tabs and `tracemill browse` both serve these."""

import re
import shlex
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from tracemill.dataset.evaluations import all_evaluations
from tracemill.dataset.runs.folder import RunFolder
from tracemill.dataset.runs.results import Outcome
from tracemill.dataset.runs.settings import Settings, read_settings
from tracemill.dataset.state import DatasetState
from tracemill.dataset.token_texts import read_token_texts
from tracemill.dataset.versions.difference import rows_between, settings_between
from tracemill.dataset.versions.history import read_history
from tracemill.dataset.versions.reader import Version, read_version, version_at
from tracemill.errors import TracemillError, UsageError
from tracemill.quality.checks import CHECKS
from tracemill.recipe import Recipe
from tracemill.storage import Storage
from tracemill.web.drafter_chart import drafter_chart
from tracemill.web.rows.files import RowFile
from tracemill.web.rows.filters import Filter
from tracemill.web.rows.generated import files_of_run
from tracemill.web.rows.published import files_of_version
from tracemill.web.rows.search import PAGE_ROWS, FoundRow, find_page, find_row
from tracemill.web.rows.shown import show_row
from tracemill.web.run_page import AirflowFacts, render_notice, render_report
from tracemill.web.templating import render

# Servers draw these pages here. However many are asked for, memory stays bounded and the servers' own threads free.
PAGE_THREADS = ThreadPoolExecutor(3, "tracemill-pages")

_MOST_TOKENS_SHOWN = 200_000
_LISTED_FACTS = ("id", "conversation_id", "turn", "sample", "split", "output_tokens", "score")

Query = Mapping[str, str]


class Response(NamedTuple):
    status: int
    html: str


@dataclass(frozen=True)
class _RowSet:
    """The rows of a version, a trial or a run."""

    address: dict[str, str]  # the query that names the set
    data_set: str
    files: list[RowFile]
    model_parts: Mapping[str, str | None]
    # What the filters offer:
    sources: Sequence[str]
    reasons: Sequence[str]


@dataclass(frozen=True)
class DataSetPages:
    storage: Storage
    connection: str | None = None  # that the storage was opened with
    pinned: Sequence[str] | None = None  # the versions that today's recipe pins, where that can be read
    errors: Sequence[str] = ()  # for the top of the first page
    warnings: Sequence[str] = ()  # to go below the errors

    def respond(self, query: Query) -> Response:
        pages = {"versions": self._versions, "diff": self._diff, "rows": self._rows, "row": self._row, "run": self._run}
        name = query.get("view", "versions")
        try:
            if name not in pages:
                raise UsageError(f"There is no page {name!r}.")
            return Response(200, pages[name](query))
        except TracemillError as error:
            status = 404 if isinstance(error, UsageError) else 502
            return Response(status, render_notice(airflow=AirflowFacts(failures=[str(error)]), live=False))

    def _versions(self, _: Query) -> str:
        history = read_history(self.storage, self.pinned)
        notes = DatasetState(self.storage).notes()
        return render(
            "versions",
            uri=self.storage.uri,
            history=history,
            chart=drafter_chart(all_evaluations(self.storage)),
            runs={"The last full run": notes.current_run, "The last trial": notes.last_trial},
            pull_commands={entry.version.name: self._pull_command(entry.version) for entry in history.entries},
            errors=self.errors,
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

    def _diff(self, query: Query) -> str:
        old = self._open_version(query.get("old", ""))
        new = self._open_version(query.get("new", ""))
        settings = settings_between(old.manifest, new.manifest)
        return render("diff", old=old.manifest, new=new.manifest, rows=rows_between(old, new), settings=settings)

    def _run(self, query: Query) -> str:
        folder, settings = self._open_run(query.get("run", ""))
        return render_report(folder, settings, live=True)

    def _rows(self, query: Query) -> str:
        row_set = self._row_set(query)
        wanted = Filter.from_query(query)
        number = query.get("page", "1")
        if not re.fullmatch("[1-9][0-9]{0,8}", number):
            raise UsageError(f"There is no page {number!r}. They are numbered from 1.")
        page = find_page(row_set.files, wanted, int(number))
        return render(
            "rows",
            live=not page.complete,
            row_set=row_set,
            filters=msgspec.to_builtins(wanted),
            page=page,
            page_number=int(number),
            page_size=PAGE_ROWS,
        )

    def _row(self, query: Query) -> str:
        row_set = self._row_set(query)
        row_id = query.get("row", "")
        if row_id:
            page = find_row(row_set.files, row_id, likely_in=query.get("part", ""))
            if page.rows:
                return self._found_row(row_set, page.rows[0])
            if not page.complete:
                return render("row", live=True, row_set=row_set, listed=None)
        raise UsageError(f"There is no row {row_id!r} here.")

    def _found_row(self, row_set: _RowSet, found: FoundRow) -> str:
        listed = found.columns
        texts = read_token_texts(self.storage, row_set.model_parts)
        (content,) = found.file.contents([found.number], with_ids=texts is not None)
        shown = show_row(
            content,
            texts.pieces if texts else None,
            source=listed["source"],
            source_id=listed["source_id"] or "",
            title=listed["title"],
            reasons=listed["reasons"],
            most_tokens=_MOST_TOKENS_SHOWN,
        )
        facts = {name: listed[name] for name in _LISTED_FACTS} | content.facts
        return render("row", row_set=row_set, listed=listed, shown=shown, facts=facts, has_mask=texts is not None)

    def _row_set(self, query: Query) -> _RowSet:
        if "run" in query:
            folder, settings = self._open_run(query["run"])
            return _rows_of_run(folder, settings)
        if "trial" in query:
            return _rows_of_version(self._open_trial(query["trial"]), address={"trial": query["trial"]})
        version = self._open_version(query.get("version", ""))
        return _rows_of_version(version, address={"version": version.name})

    def _open_version(self, name: str) -> Version:
        version = read_version(self.storage, name) if _is_safe_in_a_path(name) else None
        if version is None:
            raise UsageError(f"There is no version {name!r}. It may have been pruned or withdrawn.")
        return version

    def _open_run(self, name: str) -> tuple[RunFolder, Settings]:
        folder = RunFolder(self.storage, name)
        settings = read_settings(folder) if _is_safe_in_a_path(name) else None
        if settings is None:
            raise UsageError(f"There is no run {name!r}. It may have been pruned.")
        return folder, settings

    def _open_trial(self, name: str) -> Version:
        """A trial's rows are laid out like a version, in the folder of its run."""
        folder, _ = self._open_run(name)
        outcome = folder.read("outcome.json", Outcome)
        version = version_at(self.storage, f"{outcome.folder}/") if outcome else None
        if version is None:
            raise UsageError(f"Trial {name} has no rows. It may have been pruned.")
        return version


def _rows_of_run(folder: RunFolder, settings: Settings) -> _RowSet:
    recipe = Recipe.model_validate(settings.recipe)
    return _RowSet(
        address={"run": folder.id},
        data_set=recipe.name,
        files=files_of_run(folder, settings),
        model_parts=settings.model.parts,
        sources=list(recipe.samplings),
        reasons=[*CHECKS, *recipe.validation.custom],
    )


def _rows_of_version(version: Version, address: dict[str, str]) -> _RowSet:
    manifest = version.manifest
    return _RowSet(
        address=address,
        data_set=manifest.name,
        files=files_of_version(version),
        model_parts=manifest.model["parts"],
        sources=[source.name for source in manifest.sources],
        reasons=list(manifest.statistics.faults),
    )


def _is_safe_in_a_path(name: str) -> bool:
    return bool(re.fullmatch("[A-Za-z0-9][A-Za-z0-9_-]{0,99}", name))
