"""Step: check what can be checked without a GPU, and freeze the run's settings."""

import logging
import uuid
from datetime import UTC, datetime
from importlib.metadata import version

import msgspec

from tracemill import home
from tracemill.dataset.runs.folder import RunFolder
from tracemill.dataset.runs.progress import all_progress
from tracemill.dataset.runs.settings import Settings, read_settings, require_known_names
from tracemill.dataset.state import DATASET, Dataset
from tracemill.dataset.storage import documents, open_storage
from tracemill.dataset.storage.dry import DryStorage
from tracemill.dataset.versions.reader import latest_version
from tracemill.errors import UsageError
from tracemill.model.arguments import alike_to_a_server
from tracemill.model.chat import Chat
from tracemill.model.custom_checks import load_check
from tracemill.model.digest import digest
from tracemill.model.spec import describe_model
from tracemill.recipe import Recipe
from tracemill.recipe.connections import Connections
from tracemill.servers.launch.flags import merged_flags
from tracemill.steps.run import Run, current_run

log = logging.getLogger(__name__)


def prepare(
    recipe: Recipe,
    run_id: str | None = None,
    connections: Connections | None = None,
    *,
    scheduled: bool = False,
    trial: int | None = None,
    dry: bool = False,
) -> Run:
    """Begin a run, or reopen it with the settings that it began with. A dry run changes no storage."""
    connections = connections or Connections()
    require_known_names(recipe)
    storage = open_storage(recipe.uri, recipe.output.connection, connections)
    if dry:
        storage = DryStorage(storage)
    now = datetime.now(UTC)
    run_id = run_id or f"{now:%Y%m%dT%H%M%S}-{uuid.uuid4().hex[:8]}"
    if settings := read_settings(folder := RunFolder(storage, run_id)):
        log.info("Run %s keeps the settings it began with; a recipe edit needs a new run.", run_id)
        return Run(storage, settings, connections)

    if not dry:
        storage.sweep()
        home.sweep()
    # The first write, and so the proof that storage can be written.
    dataset = documents.write_once(storage, DATASET, Dataset(date=now.date().isoformat()))
    token = connections.secret(recipe.hub_connection)
    model = describe_model(recipe, dataset.date, token)
    if recipe.server.launch:
        merged_flags(model, recipe.server.launch)
    if (recipe.output.draft_vocab_size or 0) > model.vocab_size:
        raise UsageError(f"output.draft_vocab_size is larger than the model's vocabulary of {model.vocab_size:,}.")
    for name, target in recipe.validation.custom.items():
        load_check(name, target)
    chat = Chat(model, token)
    chat.check_template()

    current = current_run(storage, connections)
    # Data sets from the first release have no list of their own.
    latest = latest_version(storage) if not dataset.template_kwargs else None
    seen = [*dataset.template_kwargs, *([latest.manifest.model["template_kwargs"]] if latest else [])]
    seen += [current.settings.model.template_kwargs] if current else []
    every = list({digest(kwargs): kwargs for kwargs in (model.template_kwargs, *seen)}.values())
    beside_a_live_run = trial and current and any(progress.live for progress in all_progress(current.folder))

    def epoch(state: Dataset) -> int:
        return state.epoch + (recipe.refresh == "all" and state.complete_epoch == state.epoch)

    def begin(stored: Dataset | None) -> Dataset:
        # A trial generates into the next epoch without beginning it.
        state = stored or dataset
        state = msgspec.structs.replace(state, template_kwargs=every)
        if beside_a_live_run:
            return state  # `status` and `finish` go on meaning that one
        return msgspec.structs.replace(state, current_run=run_id, epoch=state.epoch if trial else epoch(state))

    dataset = documents.update(storage, DATASET, Dataset, begin)
    limits = {s.label: s.limit_after(dataset.selected.get(s.label, 0), scheduled) for s in recipe.sources}
    earlier = [kwargs for kwargs in every[1:] if model.template or alike_to_a_server(kwargs, model.template_kwargs)]
    settings = Settings(
        run_id, now, recipe.stored(), model, epoch(dataset), scheduled, limits, trial, earlier, version("tracemill")
    )
    settings = folder.write_once("settings.json", settings)
    log.info("Run %s: %s (family %s, %s)", run_id, model.path, model.family, model.reasoning)
    run = Run(storage, settings, connections)
    if settings.model == model:
        run.chat = chat  # spares the next step in this process from loading the tokenizer again
    return run
