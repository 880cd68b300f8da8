"""Fetch a remote file, whole or in ranges, through passing faults and rate limits."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, TypeVar

import requests
from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from tracemill import home, scratch
from tracemill.errors import Stopped, TracemillError, UsageError
from tracemill.recipe.fields import without_secrets
from tracemill.sources.formats.text import START_BYTES, refuse_web_page
from tracemill.sources.rows import Unreadable
from tracemill.storage import StorageError
from tracemill.storage.ranges import Ranges
from tracemill.storage.shutdown import unless_given_up

log = logging.getLogger(__name__)
T = TypeVar("T")

_BLOCK = 1 << 20
_LONGEST_WAIT_SECONDS = 900  # the Hub's window is 300


class RateLimited(StorageError):
    """A server has answered 429."""

    def __init__(self, server: str, headers: Mapping[str, str]) -> None:
        self.seconds = _seconds_asked(headers)
        until = f" for the next {self.seconds:,.0f} s" if self.seconds else ""
        super().__init__(f"{server} takes no more requests{until} (HTTP 429).")


def _seconds_asked(headers: Mapping[str, str]) -> float:
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    limit = parse_ratelimit_headers(headers)
    if limit and not limit.remaining:  # the Hub sends this header with every answer
        return limit.reset_in_seconds
    after = headers.get("Retry-After", "").strip()
    if after.isdecimal():
        return int(after)
    try:
        return max(0, parsedate_to_datetime(after).timestamp() - time.time())
    except ValueError:
        return 0


def web_blocks(url: str) -> Iterable[bytes]:
    try:
        with requests.get(url, stream=True, timeout=60) as response:
            status = response.status_code
            if status == 429:
                raise RateLimited(without_secrets(url), response.headers)
            if status >= 400:
                kind = StorageError if status >= 500 or status == 408 else UsageError
                raise kind(f"{without_secrets(url)} answered HTTP {status}. Check the source's path.")
            blocks = response.iter_content(_BLOCK)
            start = b""
            while len(start) < START_BYTES and (block := next(blocks, b"")):
                start += block
            refuse_web_page(start[:START_BYTES], "html" in response.headers.get("Content-Type", "").lower())
            yield start
            yield from blocks
    except Unreadable as error:
        raise UsageError(f"Cannot use {without_secrets(url)}: {error}.") from None
    except requests.RequestException as error:  # its text would hold the URL's signature
        raise StorageError(f"Cannot download {without_secrets(url)} ({type(error).__name__}).") from None


class Downloads:
    """The downloads of one source. They share their connections, and wait between tries until `stop` is set."""

    def __init__(self, stop: threading.Event) -> None:
        self._stop = stop
        self._http = requests.Session()

    def ranges(self, url: str, headers: dict[str, str]) -> Ranges | None:
        """A file that is fetched as it is read. None if the server serves no ranges, or fails."""

        def ask(start: int, end: int) -> tuple[int, bytes] | None:
            """The size of the whole file, and the bytes of this range."""
            ranged = {**headers, "Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
            request = partial(self._http.get, url, headers=ranged, stream=True, timeout=60)
            with suppress(requests.RequestException, KeyError, ValueError), request() as response:
                if response.status_code == 429:
                    raise RateLimited(without_secrets(url), response.headers)
                if response.status_code == 206:
                    return int(response.headers["Content-Range"].rpartition("/")[2]), response.content
            return None

        def fetch(start: int, end: int) -> bytes:
            if (answer := ask(start, end)) is None or len(answer[1]) != end - start:
                raise StorageError(f"Cannot download a part of {without_secrets(url)}.")
            return answer[1]

        first = self.retrying(partial(ask, 0, 1))
        if first is None:
            return None
        size, _ = first
        return Ranges(size, lambda start, end: self.retrying(partial(fetch, start, end)))

    @contextmanager
    def whole(self, name: str, blocks: Callable[[], Iterable[bytes]]) -> Iterator[Path]:
        with self.to_file(name, blocks) as file:
            yield Path(file.name)

    def to_file(self, name: str, blocks: Callable[[], Iterable[bytes]]) -> IO[bytes]:
        """Download into a file that lasts until it is closed or dropped."""
        file = NamedTemporaryFile(dir=home.folder("downloads"), prefix=".", suffix=".tmp")  # noqa: SIM115
        scratch.lock(file)

        def download() -> None:
            file.seek(0)
            file.truncate()
            reported = time.monotonic()
            for block in blocks():
                file.write(block)
                if time.monotonic() - reported > 10:
                    reported = time.monotonic()
                    log.info("Downloading %s: %.0f MB", name, file.tell() / 1e6)
            file.flush()

        self.retrying(download)
        return file

    def retrying(self, action: Callable[[], T]) -> T:
        tries = Retrying(
            retry=retry_if_exception(_may_pass),
            wait=_seconds_to_wait,
            stop=stop_after_attempt(5),
            before_sleep=_warn,
            sleep=self._wait,
            reraise=True,
        )
        return tries(action)

    def _wait(self, seconds: float) -> None:
        # Ctrl-C reaches only the main thread, and this may be another.
        if unless_given_up(partial(self._stop.wait, seconds), "A download"):
            raise Stopped


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, RateLimited):
        return error.seconds <= _LONGEST_WAIT_SECONDS
    return isinstance(error, TracemillError) and not isinstance(error, UsageError)


def _seconds_to_wait(attempt: RetryCallState) -> float:
    error = attempt.outcome and attempt.outcome.exception()
    asked = error.seconds if isinstance(error, RateLimited) else 0
    return asked + wait_exponential(0.5)(attempt)


def _warn(attempt: RetryCallState) -> None:
    log.warning("%s Trying again in %.1f s.", attempt.outcome and attempt.outcome.exception(), attempt.upcoming_sleep)
