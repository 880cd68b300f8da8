"""What a recipe may say. docs/recipe.md describes each key."""

import re
from collections import Counter
from typing import Annotated, Any, Literal, Self

from croniter import croniter
from pydantic import Field, JsonValue, field_validator, model_validator

from tracemill.recipe.fields import (
    Count,
    HubIdOrFolder,
    Location,
    Name,
    Seconds,
    Section,
    ServerUrl,
    Share,
    TimeOfDay,
    is_url,
    without_secrets,
)
from tracemill.recipe.judging import UserFunction
from tracemill.recipe.launch import Launch
from tracemill.recipe.sampling import Sampling
from tracemill.recipe.sources import FOR_GENERATING, Source

Policy = Literal["keep", "quarantine", "fail"]


def is_schedule(value: object) -> bool:
    return isinstance(value, str) and bool(croniter.is_valid(value))


class Reasoning(Section):
    open: str = Field(default="<think>", min_length=1)
    close: str = Field(default="</think>", min_length=1)


class Model(Section):
    path: HubIdOrFolder
    revision: str | None = None
    tokenizer: HubIdOrFolder | None = None
    family: str | None = None
    chat_template: Location | None = None
    template_kwargs: dict[str, JsonValue] = {}
    trust_remote_code: bool | None = None
    reasoning: Reasoning | Literal[True, False] | None = None
    weights_id: str | None = None

    @field_validator("reasoning", mode="before")
    @classmethod
    def _markers(cls, value: Any) -> Any:
        if isinstance(value, list) and len(value) == 2:
            return {"open": value[0], "close": value[1]}
        if value is None or isinstance(value, bool | dict | Reasoning):
            return value
        raise ValueError("write true, false, or the markers as {open: <think>, close: </think>}")


class Server(Section):
    launch: Launch | None = None
    urls: list[ServerUrl] | None = Field(default=None, min_length=1)
    connection: str | None = None
    queue: Name | None = None
    served_model: str | None = None
    api_key_env: str = "SGLANG_API_KEY"
    idle_timeout: Seconds = 900
    hang_timeout: Seconds = 300
    outage_timeout: Seconds = 900

    @model_validator(mode="before")
    @classmethod
    def _one_way(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        given = [key for key in ("launch", "urls", "connection") if values.get(key) is not None]
        if len(given) > 1:
            raise ValueError(f"give one of launch, urls and connection, not {' and '.join(given)}")
        return values if given else {**values, "launch": {}}


MOST_PARALLEL_CHUNKS = 16  # as many tasks as Airflow runs for one DAG, by default


class Generate(Section):
    chunk_size: Count | None = None
    concurrency: Count | None = None
    parallel_chunks: Count | None = None
    retries: int = Field(default=3, ge=0)
    retry_delay: Seconds = 30

    @field_validator("chunk_size", "concurrency", "parallel_chunks", mode="before")
    @classmethod
    def _auto(cls, value: Any) -> Any:
        return None if value == "auto" else value


class Drift(Section):
    """How far a version may differ from the one before."""

    reasoning_share: Share = 0.2
    median_length: float = Field(default=2, ge=1)  # a factor, either way
    quarantine_share: Share = 0.1
    accuracy: float = Field(default=0.15, ge=0)


class Replay(Section):
    rows: int = Field(default=4, ge=0)  # in each chunk
    max_tokens: Count = 2048  # scoring holds the logits of every token at once
    tolerance: Annotated[float, Field(gt=0)] | None = None  # each server session measures its own
    on_mismatch: Literal["warn", "fail"] = "fail"


class Validate(Section):
    max_quarantined: Share = 0.2
    max_truncated: Share = 0.5
    checks: dict[str, Policy] = {}
    custom: dict[Name, UserFunction] = {}
    resamples: int = Field(default=0, ge=0, le=10)
    drift: Drift | Literal[False] = Drift()
    replay: Replay = Replay()

    @model_validator(mode="after")
    def _nothing_to_keep(self) -> Self:
        if self.checks.get("request_failed") == "keep":
            raise ValueError("a failed request has no tokens to keep; choose quarantine or fail")
        return self

    def policy(self, check: str) -> Policy:
        return self.checks.get(check, "quarantine")


class Budget(Section):
    time: Seconds | None = None
    tokens: Count | None = None
    until: TimeOfDay | None = None


class Retention(Section):
    keep: Count = 5
    pinned: list[str] = []


class Output(Section):
    uri: Location
    connection: str | None = None
    shared: bool = False
    shard_mb: float = Field(default=256, gt=0, le=1024)
    validation_share: float = Field(default=0, ge=0, lt=1)
    exports: list[str] = []
    draft_vocab_size: Count | None = None
    draft_vocab_revision: int = 0
    share_files: bool = False
    parallel_writers: Count | None = None

    @property
    def shard_bytes(self) -> int:
        return max(1, int(self.shard_mb * 2**20))

    @field_validator("uri")
    @classmethod
    def _folder_or_s3(cls, uri: str) -> str:
        if is_url(uri) and not re.match(r"s3://[^/]+", uri):
            raise ValueError("must be a folder or s3://bucket/prefix")
        return uri.rstrip("/")


class Recipe(Section):
    name: Name
    schedule: str | None = None
    refresh: Literal["new", "all"] = "new"
    max_redo: Share = 0.1
    max_loss: Share = 0.3
    model: Model
    server: Server = Server()
    sources: list[Source] = Field(min_length=1)
    hub_connection: str | None = None
    exclude: list[Source] = []
    exclude_ngram: Count = 13
    dedupe: Literal["normalized", "exact", "near"] = "normalized"
    sampling: Sampling = Sampling()
    generate: Generate = Generate()
    validation: Validate = Field(default=Validate(), alias="validate")
    output: Output
    budget: Budget = Budget()
    retention: Retention = Retention()

    @field_validator("schedule")
    @classmethod
    def _cron(cls, value: str | None) -> str | None:
        if value is not None and not is_schedule(value):
            raise ValueError(f'{value!r} is not a cron expression such as "0 2 * * *" or "@daily"')
        return value

    @model_validator(mode="after")
    def _distinct_sources(self) -> Self:
        for label, count in Counter(source.label for source in self.sources).items():
            if count > 1:
                raise ValueError(f"{count} sources are called {label!r}; give each its own `name`")
        return self

    @model_validator(mode="after")
    def _source_settings_with_effect(self) -> Self:
        for source in self.sources:
            best = source.keep_replies and source.keep_replies.best
            samples = self.sampling_of(source).samples
            if best and best >= samples:
                raise ValueError(
                    f"source {source.label} keeps the best {best} of {samples} samples, which is all. "
                    "Raise sampling.samples"
                )
        for source in self.exclude:
            for name in FOR_GENERATING:
                if getattr(source, name):
                    raise ValueError(f"{name} has no effect on the `exclude` set {source.label}. Remove it there")
        return self

    def sampling_of(self, source: Source) -> Sampling:
        return self.sampling.model_copy(update=source.own_sampling)

    def as_seen_by(self, source: Source) -> "Recipe":
        """This recipe, with a source's own sampling and template arguments over the recipe's."""
        arguments = self.model.template_kwargs | source.template_kwargs
        model = self.model.model_copy(update={"template_kwargs": arguments})
        return self.model_copy(update={"model": model, "sampling": self.sampling_of(source)})

    def with_drafter(self, drafter: str | None) -> "Recipe":
        """This recipe with another drafter, or with no speculation at all. An attached server stays as it is."""
        launch = self.server.launch and self.server.launch.with_drafter(drafter)
        return self.model_copy(update={"server": self.server.model_copy(update={"launch": launch})})

    @property
    def samplings(self) -> dict[str, Sampling]:
        """Each source's sampling, by the source's label."""
        return {source.label: self.sampling_of(source) for source in self.sources}

    @property
    def uri(self) -> str:
        return f"{self.output.uri}/{self.name}"

    def stored(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True)

    def public(self) -> Any:
        """The recipe as it may be published."""
        content = self.stored()
        if launch := content["server"]["launch"]:
            launch["env"] = dict.fromkeys(launch["env"], "***")  # a proxy's password, say
        return _scrubbed(content)


def _scrubbed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _scrubbed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_scrubbed(item) for item in value]
    return without_secrets(value) if isinstance(value, str) else value
