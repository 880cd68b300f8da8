"""Read a recipe file, and say what is wrong with it in the recipe's own terms."""

from collections.abc import Hashable, Iterator
from copy import deepcopy
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from tracemill.errors import UsageError, suggestion
from tracemill.recipe.schema import Recipe

_MOST_VALUES = 100_000
# Keys that other tools take with their sampling, by what to do instead. A near spelling would be the wrong advice.
_OTHERS_SAMPLING = {
    "Use max_new_tokens.": ("max_tokens", "max_completion_tokens", "max_output_tokens", "num_predict"),
    "Use max_total_tokens, which counts the prompt too.": ("max_length", "max_seq_len", "max_model_len"),
    "Use samples.": ("n", "best_of", "num_return_sequences"),
    "Use seed.": ("sampling_seed", "random_seed"),
    "For greedy sampling, set temperature: 0.": ("do_sample", "greedy"),
    "Use model.reasoning.": ("enable_thinking", "thinking", "reasoning"),
    "Use model.template_kwargs.": ("reasoning_effort", "chat_template_kwargs"),
    "A reply ends only where the model ends it, or at max_new_tokens. Take the key out.": (
        *("stop", "stop_sequences", "stop_strings", "stop_regex", "stop_token_ids", "eos_token_id", "ignore_eos"),
        *("min_tokens", "min_new_tokens", "min_length"),
    ),
    "tracemill stores every id of a reply, and no logprobs. Take the key out.": (
        *("logprobs", "top_logprobs", "return_logprob", "skip_special_tokens", "no_stop_trim", "stream"),
    ),
    "tracemill doesn't constrain replies. Ask for the format in the prompt, and take the key out.": (
        *("response_format", "json_schema", "regex", "ebnf", "grammar", "guided_json", "structured_outputs"),
    ),
    "tracemill doesn't support this way of sampling. Take the key out.": (
        *("logit_bias", "bad_words", "no_repeat_ngram_size", "num_beams", "length_penalty", "typical_p", "top_a"),
    ),
}


class _Loader(yaml.SafeLoader):
    """YAML lets a repeated key silently replace the first; a recipe must not."""

    def construct_document(self, node: yaml.Node) -> Any:
        for count, _ in enumerate(_expanded(node)):
            if count > _MOST_VALUES:
                problem = f"with its aliases written out it has over {_MOST_VALUES:,} values, which is the limit"
                raise yaml.MarkedYAMLError(problem=problem)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, value in node.value:
            if key.value in ("where", "until"):
                self._keep_as_typed(value)
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def _keep_as_typed(self, filters: yaml.Node) -> None:
        """To YAML, `no` is false, `007` is 7, `18:30` is 1110 and `2024-01-31` a date. Here they mean what they say."""
        for node in _expanded(filters):
            kind = node.tag.rpartition(":")[2]
            if kind == "timestamp" or (kind in ("bool", "int", "float") and not self._reads_back_as_typed(node)):
                node.tag = "tag:yaml.org,2002:str"

    def _reads_back_as_typed(self, node: yaml.Node) -> bool:
        value = self.yaml_constructors[node.tag](self, node)
        return str(value).lower() == str(node.value).lower()


def _expanded(root: yaml.Node) -> Iterator[yaml.Node]:
    """Each node, as often as aliases lead to it."""
    stack = [root]
    while stack:
        node = stack.pop()
        yield node
        if isinstance(node, yaml.CollectionNode):
            stack += chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value


@lru_cache(maxsize=256)
def _parsed(data: bytes) -> Any:
    """A DAG file reads each recipe three times, and parsing is the slow part."""
    return yaml.load(data, _Loader)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = deepcopy(_parsed(path.read_bytes()))
    except OSError as error:
        raise UsageError(f"Cannot read the recipe {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{path}{line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, KeyError, RecursionError):
        raise UsageError(f"{path} is not a YAML recipe. Save it as UTF-8 text.") from None
    if not isinstance(content, dict):
        raise UsageError(f"{path}: a recipe is a mapping with name, model, sources and output.")
    return content


def load_recipe(path: str | Path) -> Recipe:
    """The recipe in a YAML file, with its relative paths resolved. Raises UsageError."""
    path = Path(path).absolute()
    # A section whose lines are all commented out reads as null.
    content = {key: value for key, value in read_yaml(path).items() if value is not None}
    try:
        return Recipe.model_validate(content, context={"folder": path.parent})
    except ValidationError as error:
        raise UsageError(f"{path} is not a valid recipe:\n{problems_in(error, Recipe)}") from None


def problems_in(error: ValidationError, root: type[BaseModel]) -> str:
    problems: dict[str, str] = {}
    for detail in error.errors():
        where, what = _explain(detail, root)
        # Each branch of a union complains, and the first has come closest.
        if not (detail["type"] == "literal_error" and any(known.startswith(f"{where}.") for known in problems)):
            problems.setdefault(where, what)
    return "\n".join(f"  {where}: {what}" if where else f"  {what}" for where, what in problems.items())


def _explain(detail: ErrorDetails, root: type[BaseModel]) -> tuple[str, str]:
    """The key that one of pydantic's errors is about, and what is wrong with it."""
    where = ""
    fields = _fields(root)
    known: list[str] = []
    unknown = detail["loc"][-1] if detail["type"] == "extra_forbidden" else None
    for part in detail["loc"]:
        if isinstance(part, int):
            where += f"[{part}]"
        elif part in fields or part.replace("-", "_").isidentifier() or part == unknown:
            if part not in fields and part[0].isupper() and part != detail["loc"][-1]:
                continue  # pydantic's name for one branch of a union
            where = f"{where}.{part}".lstrip(".")
            known = list(fields)
            fields = _fields(fields.get(part))
    last = where.rpartition(".")[2]
    if detail["type"] == "extra_forbidden":
        return where, f"unknown key. {_advice_on(where) or suggestion(last, known)}"
    if detail["type"] == "missing":
        return where, "is required."
    if detail["type"] in ("model_type", "dict_type"):
        return where, "must be a mapping" + (f", such as {{{next(iter(fields))}: ...}}." if fields else ".")
    message = detail["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return where, message if message.endswith("?") else f"{message}."


def _advice_on(where: str) -> str | None:
    *sections, key = where.split(".")
    if sections[-1:] != ["sampling"]:
        return None
    return next((advice for advice, keys in _OTHERS_SAMPLING.items() if key in keys), None)


def _fields(annotation: Any) -> dict[str, Any]:
    """The keys of the section that an annotation holds, with their own annotations."""
    return {
        field.alias or name: field.annotation
        for section in _sections(annotation)
        for name, field in section.model_fields.items()
    }


def _sections(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections(argument)
