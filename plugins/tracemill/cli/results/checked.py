"""A dry run: what a recipe's sources give, how its model is asked, what would be launched, and the work left."""

import json
import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from tracemill.cli.launch import Line, Outlook, Process, outlook_of
from tracemill.cli.results import Result
from tracemill.cli.terminal import passage, plain, say, table
from tracemill.client.sessions import clamped
from tracemill.dataset.runs.results import InputCounts, Staged
from tracemill.model.spec import ModelSpec
from tracemill.recipe import Recipe
from tracemill.recipe.connections import Connections
from tracemill.recipe.fields import without_secrets
from tracemill.steps.plan import plan
from tracemill.steps.prepare import prepare
from tracemill.steps.stage import stage
from tracemill.wording import counted


@dataclass(frozen=True)
class Prompt:
    source_id: str
    shape: str
    text: str
    tokens: int | None
    turns: int


@dataclass(frozen=True)
class CheckedSource:
    name: str
    shapes: list[str]
    read: int
    duplicate: int
    filtered: int
    rejected: int
    not_taken: int
    selected: int
    columns: dict[str, str]
    prompts: list[Prompt]


@dataclass(frozen=True, repr=False)
class Checked(Result):
    uri: str
    sources: list[CheckedSource]
    family: str
    reasoning: str
    sampling: dict[str, Any]
    urls: list[str]
    processes: list[Process]
    selected: int
    left: int
    chunks: int
    taking_more: list[str]  # the sources that have yet to meet their targets, and will add to the work
    warnings: list[str]
    refusals: list[str]
    _model: ModelSpec
    _accounts: dict[str, str]  # of each source's columns
    _control_tokens: list[str]
    _server_lines: list[Line]

    def print(self) -> None:
        counts = ["read", "duplicate", "filtered", "rejected", "not_taken", "selected"]
        if not any(source.not_taken for source in self.sources):
            counts.remove("not_taken")
        lines = [[s.name, ", ".join(s.shapes), *(getattr(s, count) for count in counts)] for s in self.sources]
        say()
        table(["source", "shape", *(count.replace("_", " ") for count in counts)], lines)
        for source in self.sources:
            say(f"\nColumns of {source.name}", "bold")
            say(f"  {self._accounts[source.name]}")
            for prompt in source.prompts:
                self._print_prompt(source.name, prompt)
        _print_model(self._model)
        for line in self._server_lines:
            say(line.text, line.style)
        left = f"{self.left:,} of {counted(self.selected, 'prompt')}, in {counted(self.chunks, 'chunk')}"
        if self.taking_more:
            left += f", and then as many as it takes to meet the tokens of {', '.join(self.taking_more)}"
        say(f"Work left: {left}. Output: {self.uri}")
        for refusal in self.refusals:
            say(refusal, "red")

    def _print_prompt(self, source: str, prompt: Prompt) -> None:
        text = plain(prompt.text)
        text.highlight_words([word for word in self._control_tokens if word in prompt.text], "cyan")
        text.highlight_words(self._model.markers or (), "reverse bold")
        facts = [prompt.shape]
        if prompt.tokens:
            facts.append(counted(prompt.tokens, "token"))
        if prompt.turns > 1:
            facts.append(f"the first of {prompt.turns} turns")
        seen = "as the model sees it" if self._model.template else "before the server renders it"
        passage(f"Prompt {prompt.source_id} of {source}, {seen} ({', '.join(facts)})", text, most=2600)


def check(recipe: Recipe, connections: Connections) -> Checked:
    with _logged_warnings() as warnings:
        run = prepare(recipe, connections=connections, dry=True)
        staged = [stage(run, source.label, logs_prompts=False) for source in run.recipe.sources]
        with closing(run.judge):
            planned = plan(run)
        with closing(run.servers()) as servers:
            urls = [without_secrets(url) for url in servers.urls]
            outlook = outlook_of(servers) if servers.launch else Outlook([Line(f"Attach:   {', '.join(urls)}")])
    model = run.settings.model
    sources = [_source(each, planned.sources[each.source]) for each in staged]
    lines = list(outlook.lines)
    prompt_tokens = max(prompt.tokens or 1 for source in sources for prompt in source.prompts)
    if warning := clamped(run.recipe, outlook.context or model.context, prompt_tokens):
        lines.append(Line.warning(warning))
    return Checked(
        uri=run.recipe.uri,
        sources=sources,
        family=model.family,
        reasoning=model.reasoning,
        sampling=model.sampling,
        urls=urls,
        processes=outlook.processes,
        selected=sum(source.selected for source in sources),
        left=sum(chunk.size for chunk in planned.chunks),
        chunks=len(planned.chunks),
        taking_more=[label for label, target in planned.targets.items() if target.open],
        warnings=[*warnings, *(line.text for line in lines if line.is_warning)],
        refusals=outlook.refusals,
        _model=model,
        _accounts={each.source: each.reading.account for each in staged},
        _control_tokens=list(run.chat.controls.ids),
        _server_lines=lines,
    )


@contextmanager
def _logged_warnings() -> Iterator[list[str]]:
    """The steps give their warnings to the log, which a program that reads the result doesn't see."""
    warnings: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            warnings.append(record.getMessage())

    log = logging.getLogger("tracemill")
    log.addHandler(collector := Collector(logging.WARNING))
    try:
        yield warnings
    finally:
        log.removeHandler(collector)


def _source(staged: Staged, counts: InputCounts) -> CheckedSource:
    prompts = [
        Prompt(example.source_id, shape, example.text, tokens=example.tokens, turns=example.turns)
        for shape, example in staged.reading.examples.items()
    ]
    return CheckedSource(
        name=staged.source,
        shapes=list(staged.shapes),
        read=counts.read,
        duplicate=counts.duplicate,
        filtered=counts.filtered - counts.not_taken,
        rejected=counts.rejected,
        not_taken=counts.not_taken,
        selected=counts.selected,
        columns=staged.reading.columns,
        prompts=prompts,
    )


def _print_model(model: ModelSpec) -> None:
    """The model's mode and sampling, and how single sources differ from them."""
    say(f"\nFamily:   {model.family}")
    arguments = f"; the template is given {json.dumps(model.template_kwargs)}" if model.template_kwargs else ""
    say(f"Replies:  {model.reasoning}{arguments}")
    say(f"Sampling: {', '.join(f'{name} {value}' for name, value in model.sampling.items())}")
    for source in model.modes:
        own = model.of(source)
        facts = [own.reasoning]
        if own.template_kwargs != model.template_kwargs:
            facts.append(f"the template is given {json.dumps(own.template_kwargs)}")
        facts += [f"{name} {value}" for name, value in own.sampling.items() if value != model.sampling[name]]
        say(f"In {source}: {'; '.join(facts)}")
