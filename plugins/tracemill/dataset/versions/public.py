"""A version's public copy: its published rows, and nothing that tells where they were made or what was left out."""

import re
from pathlib import PurePosixPath
from typing import Any

import msgspec
from msgspec.structs import replace

from tracemill.dataset.runs.results import SourceReading
from tracemill.dataset.sessions import ServerInfo, Session
from tracemill.dataset.versions.manifest import Manifest
from tracemill.trainers import vocabulary

_PLACE = re.compile(r"(\w+://|(?<![\w.-])~?/)[^\s'\"`,;)]+")  # a URL or a path
# All that the card, the trainers' commands and `verify` need to know of the model.
_OF_THE_MODEL = (
    *("identity", "parts", "commit", "family", "model_type", "trust_remote_code", "weights", "tensors", "layers"),
    *("stored_dtype", "stored_quantization", "vocab_size", "markers", "stop_ids", "sampling", "template_kwargs"),
)
_OF_THE_FLAGS = ("device", "tp_size", "pp_size")


def public_manifest(manifest: Manifest) -> Manifest:
    """The manifest of a public copy. Of the recipe and the model it keeps only what is named here."""
    model = {name: manifest.model[name] for name in _OF_THE_MODEL if name in manifest.model}
    path = manifest.model["path"]
    model["path"] = path if _is_on_the_hub(path) else PurePosixPath(path).name
    sources = [
        replace(source, origin=source.origin if _is_on_the_hub(source.origin) else "files", reading=SourceReading())
        for source in manifest.sources
    ]
    return replace(
        manifest,
        model=model,
        recipe=_public_recipe(manifest),
        sources=sources,
        servers=list(map(_public_session, manifest.servers)),
        replay=replace(manifest.replay, skipped=_without_places(manifest.replay.skipped)),
        mixed=_without_places(manifest.mixed),
        earlier_template_kwargs=[],
        files=[replace(file, shared=False) for file in manifest.files if file.split or file.path == vocabulary.FILE],
    )


def is_public_copy(manifest: Manifest) -> bool:
    return "output" not in manifest.recipe


def _public_recipe(manifest: Manifest) -> dict[str, Any]:
    recipe = manifest.recipe
    sources = [
        {"name": summary.name, "sampling": source.get("sampling"), "template_kwargs": source.get("template_kwargs", {})}
        for summary, source in zip(manifest.sources, recipe["sources"], strict=True)
    ]
    return {"sampling": recipe["sampling"], "sources": sources}


def _public_session(session: Session) -> Session:
    """What the card's cautions and the trainers' commands take from a session."""
    flags = {name: value for name, value in (session.server.flags or {}).items() if name in _OF_THE_FLAGS}
    server = ServerInfo(session.server.backend, names=(), version=session.server.version, flags=flags)
    imported = session.imported and replace(session.imported, files=[])
    kept = replace(session, url="", server=server, preflight=[], image=None, imported=imported)
    return msgspec.convert(_without_places(msgspec.to_builtins(kept)), Session)


def _is_on_the_hub(place: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", place))


def _without_places(value: Any) -> Any:
    """A copy of a JSON value."""
    if isinstance(value, dict):
        return {key: _without_places(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_places, value))
    return _PLACE.sub("***", value) if isinstance(value, str) else value
