"""A model's files, in a folder or on the Hub, and hashes of their content."""

import hashlib
import json
import logging
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from tracemill import home, scratch
from tracemill.digest import digest
from tracemill.errors import TracemillError, UsageError
from tracemill.model.weight_files import SMALL_FILES, WeightFile, local_weights, small_names, weight_names

log = logging.getLogger(__name__)

_TOKENIZER_FILES = ("tokenizer.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken", "tokenization_*.py")
_TOKENIZER_CONFIGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
# Saving a model again rewrites these keys without changing the model.
_INCIDENTAL = {"transformers_version", "_name_or_path", "name_or_path", "_commit_hash", "chat_template"}
_COPY = "copy-"


class _Listing(msgspec.Struct, frozen=True):
    commit: str
    weights: list[WeightFile]


@dataclass(frozen=True)
class ModelFiles:
    folder: Path  # holds at least the small files
    commit: str | None  # the Hub's, or the name of a copy of another host's folder
    weights: list[WeightFile]


def is_local(path: str) -> bool:
    return path.startswith("/")


def resolve(path: str, revision: str | None, token: str | None = None) -> ModelFiles:
    """Pin a Hub id to a commit, or look at a folder. Downloads no weights."""
    if is_local(path):
        folder = small_files(path, None)
        return ModelFiles(folder, None, local_weights(folder))
    listing = _hub_listing(path, revision, token)
    return ModelFiles(_fetched(path, listing.commit, token), listing.commit, listing.weights)


def small_files(path: str, commit: str | None, token: str | None = None) -> Path:
    if copy := copy_folder(commit):
        return copy
    if is_local(path):
        if not Path(path).is_dir():
            raise UsageError(f"The model folder {path} does not exist here. Check model.path and model.tokenizer.")
        return Path(path)
    try:
        return _fetched(path, commit, token)
    except TracemillError as failure:
        if isinstance(failure, UsageError) or not (cached := _cached(path, commit)):
            raise
        return cached


def read_config(path: str, commit: str | None, token: str | None) -> dict[str, Any]:
    return read_json(small_files(path, commit, token) / "config.json")


def with_weights(repo: str, commit: str | None, token: str | None) -> Path:
    """The folder of a small model on the Hub, such as a drafter, with its weights downloaded to this host."""
    from huggingface_hub import hf_hub_download

    found = resolve(repo, commit, token)
    for file in found.weights:
        if not (found.folder / file.name).exists():
            log.info("Downloading %s of %s (%.1f GB)", file.name, repo, file.size / 1e9)
            try:
                hf_hub_download(repo, file.name, revision=found.commit, token=token)
            except Exception as error:
                raise hub_error(f"model {repo}", error) from None
    return found.folder


def _fetched(repo: str, commit: str | None, token: str | None) -> Path:
    """A commit's files never change, so once they are all here no later task needs the Hub."""
    pointer = home.folder("models") / pointer_name(repo, commit)
    if pointer.exists() and (known := Path(pointer.read_text())).is_dir():
        return known
    folder = _download(repo, commit, token)
    home.replace_file(pointer, str(folder).encode())
    return folder


def pointer_name(repo: str, commit: str | None) -> str:
    """The name of the file that says where a host has this commit's small files."""
    return f"{digest(repo, commit)}.path"


def copy_folder(commit: str | None) -> Path | None:
    """Where this host keeps a copy of that name, whether it has it yet or not."""
    return home.folder("models") / commit if commit and commit.startswith(_COPY) else None


def keep_copy(contents: dict[str, bytes]) -> str:
    """Keep the small files of another host's folder here. Returns a name that follows from their content."""
    name = _COPY + digest(sorted((file, hashlib.sha256(data).hexdigest()) for file, data in contents.items()))
    if not (target := home.folder("models") / name).exists():
        with scratch.folder(target.parent) as filling:
            for file, data in contents.items():
                (filling / Path(file).name).write_bytes(data)
            with suppress(OSError):  # another process was quicker
                filling.rename(target)
    return name


def _download(repo: str, commit: str | None, token: str | None) -> Path:
    """Download file by file. `snapshot_download` lists every subfolder first, which not every mirror of the Hub can."""
    from huggingface_hub import HfApi, hf_hub_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    try:
        names = small_names(entry.path for entry in HfApi(token=token).list_repo_tree(repo, revision=commit))
        paths = [hf_hub_download(repo, name, revision=commit, token=token) for name in names]
    except Exception as error:  # the Hub client lets its transport's errors through
        raise hub_error(f"model {repo}", error) from None
    if not paths:
        raise UsageError(f"{repo} has no config or tokenizer at its top level. Check model.path and model.tokenizer.")
    return Path(paths[0]).parent


def _cached(repo: str, commit: str | None) -> Path | None:
    """The Hub client's cache, for a worker without the Hub. Files may be missing, so no identity is taken from it."""
    from huggingface_hub import snapshot_download

    with suppress(OSError):
        return Path(str(snapshot_download(repo, revision=commit, allow_patterns=SMALL_FILES, local_files_only=True)))
    return None


def hub_error(what: str, error: Exception) -> TracemillError:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        return UsageError(
            f"The Hub refused the {what} (HTTP {status}). Check its name and revision. If it is gated or "
            "private, accept its terms and set HF_TOKEN."
        )
    return TracemillError(f"Cannot fetch the {what} from the Hub: {(str(error) or repr(error)).splitlines()[0]}")


def _hub_listing(repo: str, revision: str | None, token: str | None) -> _Listing:
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    remembered = home.folder("models") / f"{digest(repo, revision)}.json"
    try:
        api = HfApi(token=token)
        commit = str(api.model_info(repo, revision=revision).sha)
        tree = {f.path: f for f in api.list_repo_tree(repo, revision=commit) if isinstance(f, RepoFile)}
    except Exception as error:
        failure = hub_error(f"model {repo}", error)
        if isinstance(failure, UsageError) or not remembered.exists():
            raise failure from None
        log.warning("The Hub is out of reach; using %s as it was when last seen.", repo)
        return msgspec.json.decode(remembered.read_bytes(), type=_Listing)
    weights = [
        WeightFile(file.path, file.size, file.lfs.sha256 if file.lfs else file.blob_id)
        for file in (tree[name] for name in weight_names(list(tree)))
    ]
    listing = _Listing(commit, weights)
    home.replace_file(remembered, msgspec.json.encode(listing))
    return listing


def read_json(path: Path) -> dict[str, Any]:
    """A config file's content, or nothing if the model doesn't have it."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path} is not valid JSON ({error}). Download the model again.") from None


def embedding_and_head(folder: Path) -> tuple[str, str] | None:
    """The names of these two tensors, if the weights' index shows each once. With tied weights they are the same."""
    names = read_json(folder / "model.safetensors.index.json").get("weight_map", ())
    embeddings, heads = (
        [name for name in names if re.fullmatch(rf"((model|language_model|backbone)\.)*({stems})\.weight", name)]
        for stems in ("embed_tokens|embed|embeddings", "lm_head|head")
    )
    if len(embeddings) != 1 or len(heads) > 1:
        return None
    return embeddings[0], (heads or embeddings)[0]


def config_digest(config: dict[str, Any]) -> str:
    def essence(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {key: essence(value[key]) for key in sorted(value) if key not in _INCIDENTAL}

    return digest(essence(config))


def tokenizer_digest(folder: Path) -> str:
    files = sorted({path for pattern in _TOKENIZER_FILES for path in folder.glob(pattern)})
    return digest(
        [(path.name, hashlib.sha256(path.read_bytes()).hexdigest()) for path in files],
        [config_digest(read_json(folder / name)) for name in _TOKENIZER_CONFIGS],
    )
