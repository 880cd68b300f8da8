"""A recipe's `sources`."""

import codecs
import re
from dataclasses import asdict
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import JsonValue, field_serializer, field_validator, model_validator

from tracemill.errors import suggestion
from tracemill.recipe.fields import Count, Location, Name, OneOrMore, Section, is_url, without_secrets
from tracemill.recipe.judging import Grade, KeepReplies
from tracemill.recipe.presets import PRESETS
from tracemill.recipe.sampling import Sampling

Format = Literal["json", "parquet", "arrow", "csv", "xlsx", "text"]
Scalar = bool | int | float | str | None

FOR_GENERATING = ("tokens", "sampling", "template_kwargs", "keep_columns", "reference_column", "grade", "keep_replies")


class Condition(Section):
    """What a column must hold for its row to be used."""

    any_of: list[Scalar] | None = None
    none_of: list[Scalar] | None = None
    min: float | None = None
    max: float | None = None
    matches: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _plain_values(cls, value: Any) -> Any:
        return value if isinstance(value, dict) else {"any_of": value if isinstance(value, list) else [value]}

    @field_validator("any_of", "none_of", mode="before")
    @classmethod
    def _one_value(cls, value: Any) -> Any:
        return value if value is None or isinstance(value, list) else [value]

    @field_validator("matches")
    @classmethod
    def _regex(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"not a regular expression: {error}") from None
        return pattern


class Replace(Section):
    replace: str


class Source(Section):
    preset: str | None = None
    hub: str | None = None
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    path: Location | None = None
    connection: str | None = None
    name: Name | None = None
    format: Format | None = None
    encoding: str | None = None
    sheet: str | None = None
    prompt_column: str | None = None
    template: str | None = None
    shape: str | None = None
    ignore_columns: list[str] = []
    id_column: str | None = None
    where: dict[str, Condition] = {}
    system: Replace | Literal["keep", "drop"] = "keep"
    turns: Literal["all", "first", "last"] | None = None  # all, except that a request asks for the last
    limit: Count | None = None
    tokens: Count | None = None
    top_up: Count | None = None
    up_to: Count | None = None
    shuffle: bool = False
    seed: int = 0
    sampling: Sampling | None = None
    template_kwargs: dict[str, JsonValue] = {}
    keep_columns: Annotated[list[str], OneOrMore] = []
    reference_column: str | None = None
    grade: Grade | None = None
    keep_replies: KeepReplies | None = None

    @field_serializer("sampling")
    def _only_what_is_given(self, _: Sampling | None) -> dict[str, Any] | None:
        return self.own_sampling or None

    @model_validator(mode="before")
    @classmethod
    def _fill_in_preset(cls, values: Any) -> Any:
        if not isinstance(values, dict) or not isinstance(name := values.get("preset"), str):
            return values
        if name not in PRESETS:
            raise ValueError(f"unknown preset {name!r}. {suggestion(name, PRESETS).rstrip('.')}")
        preset = asdict(PRESETS[name])
        if values.get("path"):  # a local copy of the set
            preset |= {"hub": None, "config": None, "split": None}
        if values.get("template"):
            preset["prompt_column"] = None
        own = values.get("ignore_columns", [])
        ignored = list(dict.fromkeys([*preset["ignore_columns"], *own])) if isinstance(own, list) else own
        return preset | values | {"ignore_columns": ignored}

    @field_validator("system", mode="before")
    @classmethod
    def _system(cls, value: Any) -> Any:
        if isinstance(value, dict | Replace) or value in ("keep", "drop"):
            return value
        raise ValueError("write keep, drop, or {replace: the new system prompt}")

    @field_validator("format", mode="before")
    @classmethod
    def _format(cls, value: Any) -> Any:
        return {"jsonl": "json", "tsv": "csv", "txt": "text"}.get(str(value), value)

    @field_validator("encoding")
    @classmethod
    def _encoding(cls, name: str | None) -> str | None:
        try:
            return name and codecs.lookup(name).name
        except LookupError:
            raise ValueError(f"{name!r} is not an encoding such as utf-8 or cp1251") from None

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if (self.path is None) == (self.hub is None):
            raise ValueError("give either `path`, or one of `hub` and `preset`")
        if self.path and (self.config or self.revision):
            raise ValueError("`config` and `revision` belong to Hub data sets, not to a `path`")
        if self.path and is_url(self.path) and not self.path.startswith(("s3://", "https://", "http://")):
            raise ValueError("`path` must be a file, a folder, a glob, s3:// or https://")
        if self.prompt_column and self.template:
            raise ValueError("give `prompt_column` or `template`, not both")
        if self.shape and self.template:
            raise ValueError("give `shape` or `template`, not both")
        if self.up_to and not self.top_up:
            raise ValueError("`up_to` is the most that `top_up` grows to; without that, use `limit`")
        return self

    @model_validator(mode="after")
    def _can_be_graded(self) -> Self:
        if isinstance(self.grade, str) and not self.reference_column:
            raise ValueError(f"`grade: {self.grade}` needs `reference_column`, the column with the right answer")
        if self.keep_replies and not self.grade:
            raise ValueError("`keep_replies` goes by scores, so it needs `grade`")
        return self

    @property
    def own_sampling(self) -> dict[str, Any]:
        return self.sampling.model_dump(exclude_unset=True) if self.sampling else {}

    @property
    def named_columns(self) -> list[str]:
        """The columns that the recipe uses for something other than the prompt."""
        return [*self.where, *self.keep_columns, *filter(None, (self.id_column, self.reference_column))]

    @property
    def names_its_prompt(self) -> bool:
        """Whether the recipe, rather than a preset, says which column is the prompt."""
        return self.prompt_column not in (None, PRESETS[self.preset].prompt_column if self.preset else None)

    def limit_after(self, selected_before: int, scheduled: bool) -> int | None:
        """A source with `top_up` begins at `limit`, and grows with each scheduled run."""
        if self.top_up is None:
            return self.limit
        added = self.top_up if scheduled else 0
        grown = max(selected_before + added, self.limit or self.top_up)
        return min(grown, self.up_to or grown)

    @property
    def label(self) -> str:
        """The source's name in tasks, counts and published rows."""
        if given := self.name or self.preset:
            return given
        path = PurePosixPath(without_secrets(self.path or self.hub or ""))
        words = [path.name if self.hub else path.name.split(".")[0], path.parent.name]  # `*.jsonl` has no stem
        names = (re.sub(r"[^A-Za-z0-9_.-]+", "-", word).strip("-_.") for word in words)
        return next(filter(None, names), "source")
