"""A source's files, pinned to a revision or a content hash. Nothing is fetched until it is read."""

import glob
import hashlib
import logging
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO
from urllib.parse import parse_qsl, urlsplit

import pyarrow as pa
import requests

from tracemill.digest import digest
from tracemill.errors import TracemillError, UsageError
from tracemill.model.files import hub_error
from tracemill.recipe import Source
from tracemill.recipe.connections import Connections
from tracemill.recipe.fields import without_secrets
from tracemill.sources.formats.columnar import parquet_rows
from tracemill.sources.formats.reader import Reader, blamed_on, format_of
from tracemill.sources.formats.text import START_BYTES, refuse_web_page
from tracemill.sources.places.downloads import Downloads, RateLimited, web_blocks
from tracemill.sources.rows import Row
from tracemill.sources.splits import EVERY_SPLIT, Chosen, of_split
from tracemill.storage import Storage
from tracemill.storage.ranges import Ranges

log = logging.getLogger(__name__)

_NOT_DATA = (
    "readme*",
    "license*",
    "dataset_info*.json",
    "dataset_dict.json",
    "cache-*.arrow",
    "state.json",
    "manifest.json",
    "_*",
    ".*",
    "~$*",
)
_ONLY_ALONE = re.compile(r"\.(xls[xm]|traj)(\.\w+)?$", re.I)
# The parts of a signed URL's query that change with each signing: Amazon's, Google's, Azure's and GitHub's.
_SIGNATURE = re.compile(r"(x-amz-|x-goog-)?signature|sig", re.I)
_OF_SIGNING = re.compile(
    r"x-(amz|goog)-.+|signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid|sig|s[et]|sk[et]|jwt", re.I
)


@dataclass(frozen=True)
class SourceFile:
    """One file of a source. `fetch` gives it on this host's disk."""

    name: str
    fetch: Callable[[], AbstractContextManager[Path]]
    ranged: Callable[[], Ranges | None] = lambda: None  # for a remote file that can be read in parts

    @property
    def is_parquet(self) -> bool:
        return self.name.lower().endswith(".parquet")

    def rows(self, reader: Reader, in_parts: bool) -> Iterator[Row]:
        """`in_parts`: the reader may stop early, so fetch a remote file only as far as it is read, if possible."""
        if in_parts and self.is_parquet and (ranges := self.ranged()):
            with blamed_on(self.name), _unless_a_web_page(ranges.open()) as stream:
                yield from parquet_rows(stream)
        else:
            with self.fetch() as path:
                yield from reader.rows(path, self.name)

    @contextmanager
    def open(self, ranges: Ranges | None) -> Iterator[BinaryIO]:
        """The file as Parquet: through `ranges`, or else fetched whole."""
        if ranges:
            with _unless_a_web_page(ranges.open(read_ahead=False)) as stream:
                yield stream
        else:
            with self.fetch() as path, _unless_a_web_page(path.open("rb")) as stream:
                yield stream


@contextmanager
def _unless_a_web_page(parquet: BinaryIO) -> Iterator[BinaryIO]:
    """Parquet is read from its end, so the start is fetched only if the file turns out to be something else."""
    with parquet:
        try:
            yield parquet
        except pa.ArrowInvalid:
            parquet.seek(0)
            refuse_web_page(parquet.read(START_BYTES))
            raise


@dataclass(frozen=True)
class Located:
    """A source, pinned."""

    revision: str  # a hash of the content; or a server's tags for it, with the place where they hold
    files: Callable[[], list[SourceFile]]
    has_split: bool = False  # the files' names have settled the source's `split`


Chooser = Callable[[list[str]], Chosen]


def locate(
    source: Source, connections: Connections, hub_token: str | None, stop: threading.Event, benchmark: bool = False
) -> Located:
    downloads = Downloads(stop)
    if source.path is None:
        return _on_hub(source, hub_token, downloads)
    choose = partial(of_split, source=source, benchmark=benchmark)
    if source.path.startswith("s3://"):
        return _on_s3(source.path, source.connection, connections, choose, downloads)
    if "://" in source.path:
        name = PurePosixPath(without_secrets(source.path)).name
        return replace(_on_web(source.path, downloads), has_split=choose([name]).has_split)
    return _on_disk(source.path, choose)


def _choose_paths(paths: list[str], choose: Chooser) -> Chosen:
    """Choose by the files' names below the folder that they share. That folder's own name may settle the split too."""
    base = os.path.commonpath([os.path.dirname(path) for path in paths])  # noqa: PTH120
    by_name = {path.removeprefix(base).lstrip("/"): path for path in paths}
    chosen = choose(list(by_name))
    folder = PurePosixPath(base).name
    has_split = chosen.has_split or (folder.isalpha() and choose([folder]).has_split)
    return Chosen([by_name[name] for name in chosen.names], has_split)


def _is_data(relative: str) -> bool:
    """Whether a file that was found in a folder, rather than named, is one to read."""
    path = PurePosixPath(relative)
    hidden = any(part.startswith((".", "__")) for part in path.parts)
    return format_of(path.name) is not None and not hidden and not any(fnmatch(path.name.lower(), p) for p in _NOT_DATA)


def _data_among(names: Iterable[str]) -> list[str]:
    """Workbooks and trajectories count only in a folder that has no other data, beside which they are often copies."""
    data = list(filter(_is_data, names))
    return [name for name in data if not _ONLY_ALONE.search(name)] or data


def _nothing_at(path: str) -> UsageError:
    return UsageError(f"No data file is at {path}. Check the source's path; a relative one starts at the recipe.")


def _on_disk(pattern: str, choose: Chooser) -> Located:
    paths = sorted(path for path in _paths_at(pattern) if path.is_file())
    if not paths:
        raise _nothing_at(pattern)
    base = Path(os.path.commonpath([path.parent for path in paths]))
    chosen = _choose_paths(list(map(str, paths)), choose)
    hashes = []
    files = []
    for path in map(Path, chosen.names):
        name = str(path.relative_to(base))
        modified = path.stat().st_mtime_ns
        try:
            hashes.append((name, _sha256(path)))
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
        files.append(SourceFile(name, fetch=partial(_unchanged, path, modified)))
    return Located(digest(hashes), lambda: files, chosen.has_split)


def _paths_at(pattern: str) -> list[Path]:
    root = Path(pattern)
    if root.is_dir():
        return [root / name for name in _data_among(str(path.relative_to(root)) for path in root.rglob("*"))]
    if root.exists():
        return [root]
    return list(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def _unchanged(path: Path, modified: int) -> Iterator[Path]:
    yield path
    if path.stat().st_mtime_ns != modified:
        raise TracemillError(f"{path} changed while it was being read. Run again once it is complete.")


def _on_s3(
    uri: str, connection: str | None, connections: Connections, choose: Chooser, downloads: Downloads
) -> Located:
    from tracemill.storage.s3 import S3Storage

    bucket, _, pattern = uri.removeprefix("s3://").rstrip("/").partition("/")
    storage = S3Storage(f"s3://{bucket}", lambda: connections.s3_client(connection))
    if pattern and (single := storage.entry(pattern)):
        found = {pattern: single}
    elif glob.has_magic(pattern):
        parts = pattern.split("/")
        fixed = "/".join(parts[: next(i for i, part in enumerate(parts) if glob.has_magic(part))])
        found = {
            key: entry
            for key, entry in storage.list(fixed).items()
            if fnmatch(key, pattern.replace("**/", "*")) and ("**" in pattern or key.count("/") == len(parts) - 1)
        }
    else:
        every = storage.list(pattern)
        found = {pattern + name: every[pattern + name] for name in _data_among(k.removeprefix(pattern) for k in every)}
    if not found:
        raise _nothing_at(uri)
    keys, has_split = _choose_paths(list(found), choose)
    files = [
        SourceFile(
            key,
            fetch=partial(downloads.whole, key, partial(_s3_blocks, storage, key)),
            ranged=partial(storage.ranges, key),
        )
        for key in keys
    ]
    store = connections.s3_client(connection).meta.endpoint_url
    return Located(digest(store, bucket, [(key, found[key].tag) for key in keys]), lambda: files, has_split)


def _s3_blocks(storage: Storage, key: str) -> Iterable[bytes]:
    with storage.open(key) as stream:
        yield from iter(partial(stream.read, 16 << 20), b"")


def _on_web(url: str, downloads: Downloads) -> Located:
    name = without_secrets(url)
    kept = cache(partial(downloads.to_file, name, partial(web_blocks, url)))
    file = SourceFile(
        PurePosixPath(name).name,
        fetch=lambda: nullcontext(Path(kept().name)),
        ranged=partial(downloads.ranges, url, {}),
    )
    try:
        head = requests.head(url, allow_redirects=True, timeout=30)
    except requests.RequestException:
        head = None
    if head and (tag := head.headers.get("ETag")) and not tag.startswith("W/"):
        # A tag only tells one URL's versions apart. Many servers make it of the file's time and size.
        return Located(digest(_unsigned(url), _unsigned(head.url), tag), lambda: [file])
    # Without a strong tag, only the content tells whether the file has changed.
    copy = SourceFile(file.name, file.fetch)
    return Located(digest(file.name, _sha256(Path(kept().name))), lambda: [copy])  # the name tells the format


def _unsigned(url: str) -> tuple[str, list[tuple[str, str]]]:
    """What a URL asks for. The rest of its query may well choose the file, as in `export?gid=2`."""
    query = parse_qsl(urlsplit(url).query, keep_blank_values=True, encoding="latin-1")
    if any(_SIGNATURE.fullmatch(name) for name, _ in query):
        query = [(name, value) for name, value in query if not _OF_SIGNING.fullmatch(name)]
    return without_secrets(url), query


def _on_hub(source: Source, token: str | None, downloads: Downloads) -> Located:
    from huggingface_hub import HfApi, hf_hub_download, hf_hub_url
    from huggingface_hub.errors import HfHubHTTPError
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    repo = str(source.hub)

    def ask(call: Callable[[], Any]) -> Any:
        def once() -> Any:
            try:
                return call()
            except TracemillError:
                raise
            except Exception as error:  # the Hub client lets its transport's errors through
                if isinstance(error, HfHubHTTPError) and error.response.status_code == 429:
                    raise RateLimited("The Hub", error.response.headers) from None
                raise hub_error(f"data set {repo}", error) from None

        return downloads.retrying(once)

    commit = str(ask(lambda: HfApi(token=token).dataset_info(repo, revision=source.revision).sha))

    def fetch(name: str, number: int, total: int) -> AbstractContextManager[Path]:
        log.info("%s: file %s of %s, %s", source.label, number, total, name)
        download = partial(hf_hub_download, repo, name, repo_type="dataset", revision=commit, token=token)
        return nullcontext(Path(ask(download)))

    def files() -> list[SourceFile]:
        names = ask(partial(_split_files, source, commit, token))
        found = []
        for number, name in enumerate(names, 1):
            url = hf_hub_url(repo, name, repo_type="dataset", revision=commit)
            ranged = partial(downloads.ranges, url, build_hf_headers(token=token))
            found.append(SourceFile(name, fetch=partial(fetch, name, number, len(names)), ranged=ranged))
        return found

    return Located(commit, files, has_split=True)


def _split_files(source: Source, commit: str, token: str | None) -> list[str]:
    """`datasets` knows which files make up a config and a split. We read them ourselves, as its readers
    stop at the first row whose types differ from the others'."""
    import datasets

    had_progress_bars = not datasets.are_progress_bars_disabled()
    datasets.disable_progress_bars()
    try:
        builder = datasets.load_dataset_builder(source.hub, source.config, revision=commit, token=token)
    except (ValueError, FileNotFoundError) as error:
        detail = " ".join(str(error).split())[:400]
        raise UsageError(f"Cannot open the data set {source.hub}: {detail} Check the source's `config`.") from None
    finally:
        if had_progress_bars:  # the process may be a notebook's
            datasets.enable_progress_bars()
    splits = {str(split): files for split, files in (builder.config.data_files or {}).items()}
    if source.split == EVERY_SPLIT:
        splits.setdefault(EVERY_SPLIT, list(dict.fromkeys(url for files in splits.values() for url in files)))
    if (split := source.split or "train") not in splits:
        raise UsageError(f"{source.hub} has no split {split!r}. Set `split` to one of: {', '.join(splits)}.")
    return [url.partition(f"@{commit}/")[2] for url in splits[split]]
