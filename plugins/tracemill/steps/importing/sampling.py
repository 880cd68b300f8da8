"""How old replies were drawn. One that was drawn otherwise than the recipe asks must not pass for the recipe's."""

import math
from dataclasses import dataclass
from typing import Any, Self

import pydantic

from tracemill.errors import UsageError, suggestion
from tracemill.model.spec import NEUTRAL_SAMPLING, is_greedy
from tracemill.recipe.sampling import Sampling
from tracemill.sources.cells import structured
from tracemill.sources.rows import BadRow
from tracemill.sources.shapes.sglang_log import is_log_line

# The objects in which a row may keep its request's settings, in any nesting.
_HOLDERS = (
    *("obj", "metadata", "body", "request", "params", "extra_body"),
    *("sampling_params", "sampling", "generation_config"),
)
# Each of these makes a reply other than a plain draw from the model.
_STEERING = (
    *("regex", "ebnf", "json_schema", "structural_tag", "structured_outputs", "guided_json", "guided_regex"),
    *("guided_choice", "guided_grammar", "logit_bias", "min_new_tokens", "min_tokens", "ignore_eos"),
    *("custom_logit_processor", "lora_path", "max_thinking_tokens", "watermark", "use_beam_search"),
)
_STOPS = ("stop", "stop_sequences", "stop_regex")
_FROM_THE_MODEL = ("temperature", "top_p", "top_k")  # a server may fill these in from generation_config.json
_EXAMPLE = "`--sampling temperature=0.6,top_p=0.95`, or `--sampling recipe` if it was the recipe's"


def sampling_in(row: dict[str, Any]) -> dict[str, Any]:
    """The values that a row tells. SGLang's log has those that its sampler was given, so any other was neutral."""
    told = dict(NEUTRAL_SAMPLING) if is_log_line(row) else {}
    for holder in _holders(row):
        if steering := _steering(holder):
            raise BadRow(f"its request had `{steering}`, and the recipe's replies are drawn without that")
        for name in NEUTRAL_SAMPLING:
            if holder.get(name) not in (None, ""):
                told[name] = _number(name, holder[name])
    return told


def stop_strings_in(row: dict[str, Any]) -> list[Any]:
    """The texts at which a row's request was to end."""
    given = (structured(holder.get(name)) for holder in _holders(row) for name in _STOPS)
    return [stop for stops in given for stop in (stops if isinstance(stops, list) else [stops]) if stop]


def _holders(row: dict[str, Any]) -> list[dict[str, Any]]:
    holders = [row]
    for holder in holders:
        holders += (inner for name in _HOLDERS if isinstance(inner := structured(holder.get(name)), dict))
    return holders


def _steering(holder: dict[str, Any]) -> str | None:
    form = structured(holder.get("response_format"))
    if isinstance(form, dict) and form.get("type") not in (None, "text"):
        return "response_format"
    return next((name for name in _STEERING if holder.get(name)), None)


@dataclass(frozen=True)
class Statement:
    """What the user says of the values that rows don't tell."""

    values: dict[str, Any] | None = None  # all of them; None if nothing is said, or if they are the recipe's
    is_the_recipes: bool = False

    @classmethod
    def parse(cls, text: str | None) -> Self:
        if text is None or text == "recipe":
            return cls(is_the_recipes=text is not None)
        pairs = (item.partition("=") for item in text.split(","))
        given = {name.strip(): value.strip() for name, _, value in pairs}
        for name in given.keys() - NEUTRAL_SAMPLING.keys():
            hint = suggestion(name, NEUTRAL_SAMPLING)
            raise UsageError(f"--sampling has no value {name!r}. {hint} Write {_EXAMPLE}.")
        try:
            values = {name: _number(name, value) for name, value in given.items()}
            Sampling.model_validate(values)
        except (BadRow, pydantic.ValidationError):
            raise UsageError(f"--sampling {text} has a value that no server takes. Write {_EXAMPLE}.") from None
        return cls(NEUTRAL_SAMPLING | values)

    def require(self, told: dict[str, Any], recipes: dict[str, Any]) -> None:
        """Raise unless a reply whose row has `told` these values was drawn with the recipe's."""
        used = (recipes if self.is_the_recipes else self.values or NEUTRAL_SAMPLING) | told
        is_known = self.is_the_recipes or self.values or is_greedy(used) or all(map(told.__contains__, _FROM_THE_MODEL))
        names = list(NEUTRAL_SAMPLING if is_known else told)
        if is_greedy(used) and is_greedy(recipes):
            names = [name for name in names if name.endswith("_penalty")]
        if other := [name for name in names if not math.isclose(used[name], recipes[name], rel_tol=1e-6)]:
            theirs = ", ".join(f"{name} {used[name]:g}" for name in other)
            ours = ", ".join(f"{name} {recipes[name]:g}" for name in other)
            raise BadRow(f"it was drawn with {theirs}, where the recipe has {ours}. To take it, change the recipe")
        if not is_known:
            raise BadRow(f"its row doesn't tell all of its sampling. State the rest, as in {_EXAMPLE}")


def _number(name: str, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise BadRow(f"its `{name}` is not a number")
    return (int(number) or -1) if name == "top_k" else number  # vLLM writes "no limit" as 0
