"""All the rows that one list shows: those of a version, a trial or a run, or those in which two versions differ."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tracemill.dataset.runs.folder import RunFolder
from tracemill.dataset.runs.settings import Settings
from tracemill.dataset.versions.reader import Version
from tracemill.quality.checks import CHECKS
from tracemill.recipe import Recipe
from tracemill.web.rows.compared import Comparison
from tracemill.web.rows.files import RowFile
from tracemill.web.rows.filters import Filter
from tracemill.web.rows.generated import files_of_run
from tracemill.web.rows.published import VersionRows

_FEW_ROWS = 20_000

ModelParts = Mapping[str, str | None]


@dataclass(frozen=True)
class RowSet:
    address: dict[str, str]  # the query that names the set
    data_set: str
    files: list[RowFile]
    model_parts: ModelParts
    is_small: bool  # so that a page may read a few columns of all its files without being asked to
    # What the filters offer:
    sources: Sequence[str]
    reasons: Sequence[str]
    blind_spots: Callable[[Filter], list[str]] = lambda _: []
    comparison: Comparison | None = None


def rows_of_run(folder: RunFolder, settings: Settings) -> RowSet:
    recipe = Recipe.model_validate(settings.recipe)
    return RowSet(
        address={"run": folder.id},
        data_set=recipe.name,
        files=files_of_run(folder, settings),
        model_parts=settings.model.parts,
        is_small=False,  # its files keep changing, and would be read again for each page
        sources=list(recipe.samplings),
        reasons=[*CHECKS, *recipe.validation.custom],
    )


def rows_of_version(version: Version, address: dict[str, str]) -> RowSet:
    manifest = version.manifest
    rows = VersionRows(version)
    return RowSet(
        address=address,
        data_set=manifest.name,
        files=rows.files,
        model_parts=manifest.model["parts"],
        is_small=sum(file.rows or 0 for file in manifest.files) <= _FEW_ROWS,
        sources=[source.name for source in manifest.sources],
        reasons=rows.reasons,
        blind_spots=rows.blind_spots,
    )


def rows_that_differ(old: Version, new: Version) -> RowSet:
    comparison = Comparison(old, new)
    return RowSet(
        address={"old": old.name, "new": new.name},
        data_set=new.manifest.name,
        files=comparison.files,
        model_parts=new.manifest.model["parts"],
        is_small=sum(comparison.difference.counts.values()) <= _FEW_ROWS,
        sources=list(dict.fromkeys(source.name for each in (new, old) for source in each.manifest.sources)),
        reasons=[],
        comparison=comparison,
    )
