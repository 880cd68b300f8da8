"""Step: check what can be checked without a GPU, and freeze the run's settings."""

import logging
import threading
import uuid
from contextlib import closing
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from tracemill import home
from tracemill.dataset.makers import as_it_began
from tracemill.dataset.runs.folder import RunFolder
from tracemill.dataset.runs.settings import Settings, read_settings, require_runnable
from tracemill.dataset.state import DatasetState
from tracemill.dataset.token_texts import store_token_texts
from tracemill.digest import digest
from tracemill.errors import UsageError
from tracemill.launch.plan.topology import require_valid
from tracemill.launch.remote_model import remote_folders
from tracemill.model.arguments import alike_to_a_server
from tracemill.model.chat import Chat
from tracemill.model.spec import ModelSpec, describe_model, is_greedy
from tracemill.quality.checks import CHECKS
from tracemill.quality.judge import Judge
from tracemill.recipe import Recipe, Source
from tracemill.recipe.connections import Connections
from tracemill.recipe.form import Choices
from tracemill.recipe.names import require_known_names
from tracemill.recipe.secrets import secrets_for, withhold
from tracemill.steps.run import Run
from tracemill.storage import open_storage
from tracemill.storage.dry import DryStorage
from tracemill.storage.hold import Hold

log = logging.getLogger(__name__)


def new_run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{uuid.uuid4().hex[:8]}"


def prepare(
    recipe: Recipe,
    run_id: str | None = None,
    connections: Connections | None = None,
    *,
    scheduled: bool = False,
    choices: Choices | None = None,
    dry: bool = False,
    announces: bool = False,
    stop: threading.Event | None = None,
) -> Run:
    """Begin a run, or reopen it with the settings that it began with. A dry run changes no storage.

    This step makes the run that the others are given. It waits for another run of the data set to end first, since the
    settings follow from what that one publishes.
    """
    connections = connections or Connections()
    choices = choices or Choices()
    stop = stop or threading.Event()
    require_known_names(recipe, CHECKS)
    if choices.tune_seconds and not recipe.server.launch:
        raise UsageError(
            "Tuning restarts the server with other flags, so it needs server.launch, and this recipe attaches to a "
            "server. A trial says what limits that one."
        )
    storage = open_storage(recipe.uri, recipe.output.connection, connections)
    folder = RunFolder(DryStorage(storage) if dry else storage, run_id or new_run_id())
    if settings := read_settings(folder):
        require_runnable(settings, CHECKS)
        log.info("Run %s keeps the settings it began with; a recipe edit needs a new run.", folder.id)
        return _run_of(folder, settings, recipe, connections)
    with closing(Judge(recipe, {})) as judge:
        judge.load(stop)  # so that a check or a grader that can't be loaded fails now
    if dry:
        return _begin(folder, recipe, connections, choices, scheduled=scheduled, announces=announces)
    storage.sweep()
    home.sweep()
    hold = Hold(storage, folder.id, trial=bool(choices.trial))
    with hold.kept(stop):  # the first write, and so the proof that storage can be written
        try:
            folder = RunFolder(hold.storage, folder.id)
            return _begin(folder, recipe, connections, choices, scheduled=scheduled, announces=announces)
        except BaseException:
            hold.release()
            raise


def _run_of(folder: RunFolder, settings: Settings, recipe: Recipe, connections: Connections) -> Run:
    """`recipe` has the secrets that the stored settings withhold."""
    return Run(folder.storage, settings, connections).reveal(secrets_for(settings.recipe, settings.withheld, recipe))


def _begin(
    folder: RunFolder, recipe: Recipe, connections: Connections, choices: Choices, *, scheduled: bool, announces: bool
) -> Run:
    now = datetime.now(UTC)
    state = DatasetState(folder.storage)
    token = connections.secret(recipe.hub_connection)
    remote = remote_folders(recipe, connections, folder.storage)
    model = describe_model(recipe, state.date(), token, remote, pins=state.pinned_defaults)
    model = as_it_began(folder.storage, model)
    if recipe.server.launch:
        require_valid(model, recipe.server.launch)
    if (recipe.output.draft_vocab_size or 0) > model.vocab_size:
        raise UsageError(f"output.draft_vocab_size is larger than the model's vocabulary of {model.vocab_size:,}.")
    chat = Chat(model, token)
    for source in recipe.sources:
        chat.of(source.label).check_template()
        _warn_of_equal_samples(recipe, source, model.of(source.label))
    store_token_texts(folder.storage, chat)

    todays = [mode.template_kwargs for mode in model.in_every_mode]
    all_kwargs = list({digest(kwargs): kwargs for kwargs in (*todays, *state.template_kwargs())}.values())
    stored, secrets = withhold(recipe)
    settings = Settings(
        run=folder.id,
        started=now,
        recipe=stored,
        model=model,
        epoch=state.epoch(recipe.refresh == "all"),
        scheduled=scheduled,
        limits={source.label: state.limit(source, scheduled) for source in recipe.sources},
        trial=choices.trial,
        generate_only=list(choices.generate_only),
        overrides=choices.overrides,
        tune_seconds=choices.tune_seconds,
        earlier_kwargs=_other_kwargs(model, all_kwargs),
        earlier_kwargs_by_source={label: _other_kwargs(model.of(label), all_kwargs) for label in model.modes},
        withheld=list(secrets),
        announces=announces,
        release=version("tracemill"),
    )
    state.begin(settings, recipe, all_kwargs)
    settings = folder.write_once("settings.json", settings)
    log.info("Run %s: %s (family %s, %s)", folder.id, model.path, model.family, model.reasoning)
    run = _run_of(folder, settings, recipe, connections)
    if settings.model == model:
        run.chat = chat  # spares the next step in this process from loading the tokenizer again
    return run


def _other_kwargs(model: ModelSpec, all_kwargs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The other template arguments whose stored replies may count for this model, if their prompts are today's."""
    others = [kwargs for kwargs in all_kwargs if kwargs != model.template_kwargs]
    if model.template:
        return others
    # Only the server can render the prompts, so they can't be compared.
    return [kwargs for kwargs in others if alike_to_a_server(kwargs, model.template_kwargs)]


def _warn_of_equal_samples(recipe: Recipe, source: Source, model: ModelSpec) -> None:
    samples = recipe.sampling_of(source).samples
    resamples = max(recipe.validation.resamples, source.keep_replies.resamples if source.keep_replies else 0)
    if is_greedy(model.sampling) and (samples > 1 or resamples):
        log.warning(
            "Source %s asks for %s with greedy sampling, so it pays for the same reply again. Raise the temperature.",
            source.label,
            f"{samples} samples" if samples > 1 else "resamples",
        )
