"""What to do about a source's unused columns.

A refusal offers a `template`: the present prompt with the missing columns in it, and never an answer.
"""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from tracemill.recipe import Source
from tracemill.sources.cells import Cells, is_empty, is_wordy
from tracemill.sources.columns.evidence import may_be_an_answer
from tracemill.sources.replies import has_output_ids
from tracemill.sources.rows import BadRow, BadRule, plain_name
from tracemill.sources.shapes.companions import OPTION_LISTS, PASSAGES, QUESTIONS, lettered, option_columns
from tracemill.sources.shapes.found import Found
from tracemill.sources.shapes.request_fields import SYSTEMS, TOOLS
from tracemill.sources.shapes.templating import RowTemplate, slot_for, slot_for_options

PASSAGE_ENDING = re.compile(r".*_(contexts?|passages?)")
_BEFORE_ANY_PROMPT = {*PASSAGES, "instruction", "instructions", "definition", "background", "premise", "history"}
_BEFORE_A_QUESTION = {
    *("body", "text", "content", "contexts", "passages", "documents", "table", "schema", "dialogue"),
    *("narrative", "scenario", "situation", "facts", "sentence"),
}
_ADDED_TO_ANY_TEMPLATE = {"history", *TOOLS, *SYSTEMS}
_WRONG = re.compile("wrong|incorrect|distractor|false|negative|bad")
_RIGHT = re.compile(r"(?:^|_)(?:correct|right|true|best)(?:_|$)")
_POINTS_AT_AN_OPTION = re.compile("label|correct|right|gold|answer|target")
_SHOWN_CHARS = 600


@dataclass(frozen=True)
class Missing:
    """The columns that a prompt seems to lack, with one row that lacks them."""

    found: Found
    values: dict[str, Any]  # the row's, with a value for each of the columns
    columns: list[str]
    telling: set[str]  # the columns that are suspect in themselves; the others only set equal prompts apart
    systems: set[str]  # the columns that read like a system prompt
    answers: list[Any]  # the values of the row's known answers


def advice_to_import(columns: Collection[str]) -> list[str]:
    """A sentence, if a source with these columns has replies as ids."""
    if not has_output_ids({name.partition(".")[0] for name in columns}):
        return []
    return [
        "it has replies as token ids, and a run would pay for new ones. If this model has made them, take them in "
        "with `tracemill import RECIPE FILE`."
    ]


def advice(source: Source, missing: Missing) -> str:
    found = missing.found
    values = missing.values
    if not found.column and not source.template:
        return "If so, put it into the conversation's messages."
    options = option_columns(tuple(values)).names
    if _lack_the_right_one(options, missing):
        return (
            "If so, write a `template` that prints all the options, in an order that doesn't give the answer away. "
            "None is offered, since these columns may not be all the options of one question."
        )
    withheld = [name for name in missing.columns if _may_give_it_away(name, options, missing)]
    wanted = [name for name in missing.columns if name not in withheld]
    # Once the telling columns are in the prompt, the others may set no rows apart any more.
    wanted = [name for name in wanted if name in missing.telling] or wanted
    template = _template(source, missing, wanted) if wanted else None
    prompt = _example_prompt(template, values) if template else None
    note = f"`{'`, `'.join(withheld)}` may hold the answer, which must stay out of the prompt." if withheld else ""
    if prompt is None:
        return f"If so, write a `template` that prints the parts of it that the model should see. {note}".strip()
    instead = ""
    if source.template:
        instead = " in place of its own"
    elif source.prompt_column:
        instead = " in place of `prompt_column`"
    lines = [
        f"If so, give the source this line{instead}:",
        f"  template: {json.dumps(template, ensure_ascii=False)}",
        "That row's prompt would then be:",
        *(f"  | {line}".rstrip() for line in prompt.splitlines()),
        note,
    ]
    return "\n".join(filter(None, lines))


def _may_give_it_away(name: str, options: tuple[str, ...], missing: Missing) -> bool:
    if name in options or name.rpartition(".")[2] in OPTION_LISTS:
        return False
    return may_be_an_answer(name, missing.values[name], missing.answers)


def _lack_the_right_one(options: tuple[str, ...], missing: Missing) -> bool:
    """Whether what looks like options is only the wrong ones, or several right answers."""
    values = missing.values
    listed = [name for name in missing.columns if name.rpartition(".")[2] in OPTION_LISTS]
    if set(options).isdisjoint(missing.columns):
        options = ()
    if not options and not listed:
        return False
    others = [name for name in values if name not in (*options, *listed) and not is_empty(values[name])]
    if options and _WRONG.search(options[0]):
        return True
    are_answers = options and "answer" in options[0] and not re.match("mc|option|choice|candidate", options[0])
    if are_answers and not any(map(_POINTS_AT_AN_OPTION.search, others)):
        return True
    shown = "\n".join(lettered(values[name]) or str(values[name]) for name in (*options, *listed))
    right = [str(values[name]).strip() for name in others if _RIGHT.search(name) and isinstance(values[name], str)]
    return any(len(text) > 3 and text not in shown and text.lower() not in options for text in right)


def _template(source: Source, missing: Missing, wanted: list[str]) -> str | None:
    found = missing.found
    values = missing.values
    question = source.template or slot_for(str(found.column), "")
    used = set() if source.template else found.cells.used - {found.column}
    present = {name for name in used if plain_name(name) not in _ADDED_TO_ANY_TEMPLATE}
    names = [name for name in values if name in wanted or name in present]
    options = option_columns(tuple(values)).names
    before = []
    after = []
    last = []
    for name in names:
        if name in options:
            continue
        slot = slot_for(name, values[name])
        if name.rpartition(".")[2] in OPTION_LISTS:
            last.append(slot)
        elif _goes_first(name, missing):
            before.append(slot)
        else:
            after.append(slot)
    if set(options) & set(names):
        last.append(slot_for_options(options))
    parts = [*before, question, *after, *last]
    return None if None in parts else "\n\n".join(map(str, parts))


def _goes_first(path: str, missing: Missing) -> bool:
    """A story comes before its question. An instruction comes before its material."""
    name = path.rpartition(".")[2]
    column = missing.found.column or ""
    if name in _BEFORE_ANY_PROMPT or PASSAGE_ENDING.fullmatch(name) or path in missing.systems:
        return True
    asked = missing.found.question or missing.found.messages[-1].content
    is_question = column.rpartition(".")[2] in QUESTIONS or asked.rstrip().endswith(("?", "？"))
    if not is_question or name in (*QUESTIONS, "starter_code", "hypothesis"):
        return False
    value = missing.values[path]
    order = list(missing.values)
    stands_first = column in order and order.index(path) < order.index(column)
    is_story = isinstance(value, str) and is_wordy(value, 4) and not value.rstrip().endswith(("?", "？"))
    return name in _BEFORE_A_QUESTION or is_story or (stands_first and is_wordy(value))


def _example_prompt(template: str, values: dict[str, Any]) -> str | None:
    try:
        text = RowTemplate(template, "").render(Cells(values))
    except (BadRow, BadRule):
        return None
    half = _SHOWN_CHARS // 2
    return text if len(text) <= _SHOWN_CHARS else f"{text[:half]} [...] {text[-half:]}"
