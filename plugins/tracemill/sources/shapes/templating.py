"""A source's `template`: Jinja over a row's columns, in a sandbox."""

import re
from collections.abc import Callable, Iterable, Sequence, Sized
from functools import wraps
from typing import Any

import jinja2
import jinja2.meta
from jinja2 import nodes
from jinja2.filters import make_attrgetter
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment
from jinja2.visitor import NodeTransformer

from tracemill.errors import UsageError
from tracemill.model.time_limit import OutOfTime, compile_limited, time_limit
from tracemill.sources.cells import Cells, prints_as_data, top_column
from tracemill.sources.rows import MAX_ROW_CHARS, ROW_SECONDS, BadRow, BadRule, column_name
from tracemill.sources.shapes.companions import OPTION_LISTS, lettered

# The filters that call `str` on whatever they get. The first two do so with their arguments too.
_FILLING = ("format", "replace")
_CONVERTING = (
    *("capitalize", "center", "e", "escape", "forceescape", "lower", "pprint"),
    *("safe", "string", "striptags", "title", "trim", "upper", "urlize"),
)
_MOST_CHARS = 8 * MAX_ROW_CHARS
_MOST_BITS = 1_000_000
_JINJAS_OWN = ("_loop_vars", "_block_vars")  # keywords that it adds to a call


class RowTemplate:
    def __init__(self, source: str, label: str) -> None:
        # Values are put in as text: a row that holds template syntax is never evaluated.
        self._jinja = _Sandbox()
        self._jinja.filters["lettered"] = _lettered
        try:
            self._variables = jinja2.meta.find_undeclared_variables(self._jinja.parse(source))
            self._template = self._jinja.load(source)
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(f"The template of source {label} is not valid Jinja: {error}.") from None
        if not self._variables:
            raise UsageError(f"The template of source {label} uses no column. Write one as {{{{ name }}}}.")
        paths = [*self._variables, *re.findall(r"""\bcell\(["'](.+?)["']\)""", source)]
        self.columns = {name for path in map(column_name, paths) for name in (path, top_column({}, path))}

    def render(self, cells: Cells) -> str:
        known = {name: cells.take(key) for name in self._variables if (key := column_name(name)) in cells.values}
        try:
            variables = {"cell": lambda path: cells.take(column_name(path))} | known
            with time_limit(ROW_SECONDS):
                return self._jinja.render(self._template, variables)
        except (BadRow, BadRule):
            raise
        except OutOfTime:
            raise BadRule(
                f"the `template` takes over {ROW_SECONDS} s on this row. Shorten its loops, and see that each loop "
                "and each macro that calls itself comes to an end"
            ) from None
        except Exception as error:  # a template can do arithmetic on any value
            columns = ", ".join(name[:30] for name in list(cells.values)[:12])
            raise BadRow(f"the template failed: {error}; the row has ({columns})") from None


def _lettered(options: Any) -> str:
    text = lettered(options) if options else ""
    if text is None:
        raise ValueError("`lettered` needs a list of texts, or a mapping by letter")
    return text


def slot_for(column: str, example: Any) -> str | None:
    """The Jinja that prints a column, going by one of its values. None if that has no plain form."""
    if column.rpartition(".")[2] in OPTION_LISTS and lettered(example):
        return f"{{{{ {_cell(column)} | lettered }}}}"
    if isinstance(example, list) and all(isinstance(item, str) for item in example):
        return "{{ (" + _cell(column) + " or []) | join('\\n') }}"
    return None if isinstance(example, list | dict) else f"{{{{ {_cell(column)} }}}}"


def slot_for_options(columns: Sequence[str]) -> str:
    return f"{{{{ [{', '.join(map(_cell, columns))}] | lettered }}}}"


def _cell(column: str) -> str:
    return f"cell({column!r})"


class _Sandbox(SandboxedEnvironment):
    """Jinja in which a rendering ends in time, and turns only data into text."""

    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def __init__(self) -> None:
        super().__init__(undefined=jinja2.StrictUndefined, finalize=self._printed)
        self._begin(null=None)
        for name in (*_FILLING, *_CONVERTING):
            self.filters[name] = self._checking(self.filters[name], all_arguments=name in _FILLING)
        self.filters |= {"join": self._join, "_operand": self._as_text}

    def load(self, source: str) -> jinja2.Template:
        return compile_limited(self, _Hooks().visit(self.parse(source)))

    def render(self, template: jinja2.Template, variables: dict[str, Any]) -> str:
        self._begin(null=None)
        text = template.render(variables)
        if self._met_null:  # it may only have been compared, as in `x | lower == 'yes'`
            self._begin(null="")
            if template.render(variables) != text:
                raise BadRow("an empty value would become the word None. Write `(column or '')` in its place")
        return text

    def _begin(self, null: str | None) -> None:
        """Begin a rendering in which an empty value is turned into text as `null` is."""
        self._null = null
        self._met_null = False
        self._chars = 0

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if getattr(function, "__name__", None) in ("format", "format_map"):
            arguments = tuple(map(self._as_text, arguments))
            keywords = {name: v if name in _JINJAS_OWN else self._as_text(v) for name, v in keywords.items()}
        return super().call(context, function, *arguments, **keywords)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%" and isinstance(left, str):
            if isinstance(right, dict):
                right = {name: self._as_text(value) for name, value in right.items()}
            else:
                right = tuple(map(self._as_text, right)) if isinstance(right, tuple) else self._as_text(right)
        elif _is_huge(operator, left, right):
            raise _too_much()
        return super().call_binop(context, operator, left, right)

    def _printed(self, value: Any) -> Any:
        if value is None:
            return ""
        self._chars += len(value) if isinstance(value, str) else 0
        if self._chars > _MOST_CHARS:
            raise _too_much()
        return self._as_text(value)

    def _as_text(self, value: Any) -> Any:
        """The value, which is about to be turned into text."""
        if value is None:
            self._met_null = True
            return self._null
        if isinstance(value, str) and len(value) > _MOST_CHARS:
            raise _too_much()
        if not prints_as_data(value):
            raise BadRule(f"the `template` would print {_described(value)}")
        return value

    def _checking(self, filter_: Callable[..., Any], all_arguments: bool) -> Callable[..., Any]:
        at = 1 if hasattr(filter_, "jinja_pass_arg") else 0  # Jinja's own state may come before the value

        @wraps(filter_)
        def checked(*arguments: Any, **keywords: Any) -> Any:
            end = len(arguments) if all_arguments else at + 1
            if all_arguments:
                keywords = {name: self._as_text(value) for name, value in keywords.items()}
            return filter_(*arguments[:at], *map(self._as_text, arguments[at:end]), *arguments[end:], **keywords)

        return checked

    def _join(self, items: Iterable[Any], d: Any = "", attribute: str | int | None = None) -> str:
        if attribute is not None:
            items = map(make_attrgetter(self, attribute), items)
        return str(self._as_text(d)).join(str(self._as_text(item)) for item in items)


class _Hooks(NodeTransformer):
    """Jinja's sandbox has no hook for `~`."""

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        node.nodes = [_as_operand(self.visit(operand)) for operand in node.nodes]
        return node


def _as_operand(node: nodes.Expr) -> nodes.Expr:
    return nodes.Filter(node, "_operand", [], [], None, None, lineno=node.lineno)


def _is_huge(operator: str, left: Any, right: Any) -> bool:
    """Whether an operation's result would be too large. Such arithmetic can't be interrupted."""
    if isinstance(left, int) and isinstance(right, int):
        if operator == "**":
            return (left.bit_length() - 1) * right > _MOST_BITS
        return left.bit_length() + right.bit_length() > _MOST_BITS
    sizes = [len(side) if isinstance(side, Sized) else side for side in (left, right)]
    if not all(isinstance(size, int) for size in sizes):
        return False
    return (sizes[0] * sizes[1] if operator == "*" else sum(sizes)) > _MOST_CHARS


def _too_much() -> BadRule:
    return BadRule("the `template` makes far more than a row can hold. Shorten its loops and repeats")


def _described(value: Any) -> str:
    """What it is, and what to write instead."""
    if isinstance(value, bytes):
        return "bytes as b'...'. Add `.decode()` to the column"
    if callable(value):
        name = getattr(value, "__name__", None) or getattr(value, "name", None) or "name"
        return f"the function `{name}`, not its result. Write `{name}()` to call it, or `['{name}']` for such a key"
    if isinstance(value, Iterable):
        return f"a {type(value).__name__} as Python shows it. Print its items, as with `| join(', ')`"
    return f"a Python object ({type(value).__name__}). Print one of its values instead"
