"""All that a recipe decides about its DAG, and what stands in for that while the recipe is broken.

Airflow gives a run that is under way the newest form of its DAG. So a broken recipe must leave the DAG as it was.
"""

import difflib
import logging
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import yaml
from pydantic import BaseModel, ValidationError

from tracemill import home
from tracemill.digest import digest
from tracemill.errors import UsageError
from tracemill.recipe.load import read_yaml
from tracemill.recipe.schema import MOST_PARALLEL_CHUNKS, Generate, Server, is_schedule

log = logging.getLogger(__name__)

_SECTIONS: dict[str, type[BaseModel]] = {"server": Server, "generate": Generate}
_WRITERS = 4  # few enough for the memory of one small host


class Outline(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    schedule: str | None
    queue: str | None
    retries: int
    retry_delay: float
    idle_timeout: float
    parallel_chunks: int
    parallel_writers: int = _WRITERS


def outline_of(name: str, schedule: str | None, server: Server, chunks: Generate, writers: int | None) -> Outline:
    # With 512 slots, a chunk's longest reply lasts while the next three or four chunks are sent.
    enough = min(MOST_PARALLEL_CHUNKS, 3 + 3 * _server_count(server))
    return Outline(
        name=name,
        schedule=schedule,
        queue=server.queue,
        retries=chunks.retries,
        retry_delay=chunks.retry_delay,
        idle_timeout=server.idle_timeout,
        parallel_chunks=chunks.parallel_chunks or enough,
        parallel_writers=writers or _WRITERS,
    )


def _server_count(server: Server) -> int:
    if server.launch:
        return server.launch.host_groups
    return len(server.urls) if server.urls else 1


def remember(path: Path, outline: Outline) -> None:
    if remembered(path) == outline:
        return
    try:
        _memory(path).parent.mkdir(parents=True, exist_ok=True)
        home.replace_file(_memory(path), msgspec.json.encode(outline))
    except OSError as error:
        log.warning("Cannot note the settings of %s: %s. Set TRACEMILL_HOME to a writable folder.", path, error)


def remembered(path: Path) -> Outline | None:
    """A recipe's outline from when this host last found the recipe valid."""
    try:
        return msgspec.json.decode(_memory(path).read_bytes(), type=Outline)
    except (OSError, msgspec.DecodeError):
        return None


def _memory(path: Path) -> Path:
    return home.home() / "outlines" / f"{digest(str(path.absolute()))}.json"


def salvaged(path: Path) -> Outline:
    """What can be made out of a broken recipe, value by value."""
    try:
        content = read_yaml(path)
    except UsageError:
        content = _line_by_line(path)
    schedule = _at(content, "schedule")
    output = _at(content, "output")
    writers = _at(output, "parallel_writers") if isinstance(output, dict) else None
    return outline_of(
        as_name(str(_at(content, "name") or path.stem)),
        schedule if is_schedule(schedule) else None,
        Server.model_validate(_sound_values(content, "server")),
        Generate.model_validate(_sound_values(content, "generate")),
        writers if type(writers) is int and writers > 0 else None,
    )


def _sound_values(content: dict[str, Any], name: str) -> dict[str, Any]:
    section = _SECTIONS[name]
    given = _at(content, name)
    sound: dict[str, Any] = {}
    for key in section.model_fields:
        if isinstance(given, dict) and (value := _at(given, key)) is not None:
            with suppress(ValidationError):
                section.model_validate(sound | {key: value})
                sound[key] = value
    return sound


def _at(mapping: dict[str, Any], key: str) -> Any:
    """A key's value, even if the key is misspelt."""
    close = difflib.get_close_matches(key, [each for each in mapping if isinstance(each, str)], n=1, cutoff=0.75)
    return mapping[close[0]] if close else None


def _line_by_line(path: Path) -> dict[str, Any]:
    """The plain values of a file that is not YAML: those at the top, and those under each key at the top."""
    content: dict[str, Any] = {}
    with suppress(OSError):
        for block in re.split(r"\n(?=\w)", path.read_text("utf-8-sig", errors="replace")):
            key, _, rest = re.sub(r"(?m)(^|\s)#.*", "", block).strip().partition(":")
            inner = re.findall(r"(\w+): +([^\s,{}\[\]]+)", rest)
            if key in (*_SECTIONS, "output") and inner:
                content[key] = {name: _value(text) for name, text in inner}
            else:
                content[key] = rest.partition("\n")[0].strip(" \"'")
    return content


def _value(text: str) -> Any:
    try:
        return yaml.safe_load(text)
    except (yaml.YAMLError, ValueError):
        return text.strip("\"'")


def as_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]|\.(?=\.)", "_", text)[:100]
