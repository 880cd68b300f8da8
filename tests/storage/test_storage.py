"""A folder and S3 behave alike."""

import os
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import msgspec
import pytest
from botocore.exceptions import ClientError

from tests.support.s3 import KEY, SECRET
from tracemill.errors import FatalError
from tracemill.recipe.connections import Connections
from tracemill.storage import Missing, StorageError, documents, open_storage
from tracemill.storage.hold import Hold
from tracemill.storage.s3 import S3Storage


class Tally(msgspec.Struct):
    count: int


@pytest.fixture(params=["folder", "s3"])
def storage(request, tmp_path):
    return open_storage(str(tmp_path) if request.param == "folder" else request.getfixturevalue("s3").uri)


def test_write_list_read_and_delete(storage):
    for key in ("a/2", "a/1", "ab/3"):
        storage.put(key, key.encode() * 100_000)
    assert {key: entry.size for key, entry in storage.list("a").items()} == {"a/1": 300_000, "a/2": 300_000}
    storage.put("a/b/c/4", b"")
    assert storage.folders("a") == {"b"} and storage.folders("none") == set()
    storage.delete(["a/b/c/4"])
    with storage.open("a/1") as stream:
        stream.seek(-4, os.SEEK_END)
        assert stream.read() == b"1a/1"
    storage.delete(["a/1", "never"])
    assert list(storage.list("")) == ["a/2", "ab/3"] and not storage.exists("a/1")
    with pytest.raises(Missing):
        storage.get("a/1")


def test_conditional_writes(storage):
    assert not storage.replace("key", b"0", "no such tag")
    assert storage.create("key", b"1") and not storage.create("key", b"2")
    data, tag = storage.get_tagged("key")
    assert data == b"1" and storage.replace("key", b"3", tag) and not storage.replace("key", b"4", tag)
    assert storage.get("key") == b"3"


def test_racing_updates_lose_nothing(storage, request):
    def add(_):
        documents.update(storage, "tally.json", Tally, lambda old: Tally(old.count + 1 if old else 1))

    # moto checks a condition and writes in two steps.
    racers = 1 if storage.remote and not request.getfixturevalue("s3").checks_secrets else 4
    with ThreadPoolExecutor(racers) as pool:
        list(pool.map(add, range(16)))
    assert documents.read(storage, "tally.json", Tally).count == 16


def test_a_newer_format_is_refused(storage):
    storage.put("tally.json", b'{"format_version": 2, "count": 1}')
    with pytest.raises(FatalError, match=r"format version 2.*Upgrade"):
        documents.read(storage, "tally.json", Tally)


def test_s3_errors_name_the_cause(s3, monkeypatch):
    with pytest.raises(FatalError, match="bucket 'absent' does not exist"):
        open_storage("s3://absent/x").get("key")
    if s3.checks_secrets:
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
        with pytest.raises(StorageError, match="refused the credentials") as caught:
            open_storage(s3.uri).get("key")
        assert "wrong-secret" not in str(caught.value)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(FatalError, match="no AWS credentials"):
        open_storage(s3.uri).get("key")


def refusing(client, code, when):
    def refuse(request, **_):
        if when(request):
            raise ClientError({"Error": {"Code": code}}, "Request")

    client.meta.events.register("before-send.s3", refuse)
    return client


def test_expired_credentials_are_read_again(s3, tmp_path, monkeypatch):
    file = tmp_path / "credentials"
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    file.write_text(f"[default]\naws_access_key_id=old-key\naws_secret_access_key={SECRET}\n")

    def connect():
        client = Connections().s3_client(None)
        return refusing(client, "ExpiredToken", lambda r: b"old-key" in r.headers["Authorization"])

    storage = S3Storage(s3.uri, connect)
    storage._bucket._client = connect()  # as it is after hours of use
    file.write_text(f"[default]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}\n")
    storage.put("key", b"data")
    assert storage.get("key") == b"data"


def refusing_conditions():
    def conditional(request):
        return "If-None-Match" in request.headers or "If-Match" in request.headers

    return refusing(Connections().s3_client(None), "NotImplemented", conditional)


def ignoring(*conditions):
    def drop(params, **_):
        for name in conditions:
            params.pop(name, None)

    client = Connections().s3_client(None)
    client.meta.events.register("before-parameter-build.s3.PutObject", drop)
    return client


@pytest.mark.parametrize("ignored", [None, "IfMatch", "IfNoneMatch"])
def test_a_store_without_conditional_writes_still_works_and_says_so(s3, caplog, monkeypatch, ignored):
    monkeypatch.setattr("tracemill.storage.s3.writes._SETTLE_SECONDS", 0)
    storage = S3Storage(s3.uri, lambda: ignoring(ignored) if ignored else refusing_conditions())
    assert storage.create("key", b"1") and not storage.create("key", b"2")
    assert storage.replace("key", b"3", storage.get_tagged("key")[1]) and not storage.replace("key", b"4", "stale")
    assert caplog.text.count("has no conditional writes") == 1 and list(storage.list("")) == ["key"]


def test_a_store_with_conditional_writes_is_probed_once_and_without_a_trace(s3, caplog):
    client, puts = Connections().s3_client(None), []
    client.meta.events.register("before-send.s3.PutObject", lambda request, **_: puts.append(request.url))
    storage = S3Storage(s3.uri, lambda: client)
    assert storage.create("a", b"1")
    puts.clear()
    assert storage.create("b", b"1") and len(puts) == 1
    assert "conditional" not in caplog.text and list(storage.list("")) == ["a", "b"]


def racers(s3, monkeypatch, name):
    """Two writers on a store that ignores conditions. Both look at the key before either writes it the first time."""
    looked, written, waiting = threading.Barrier(2), threading.Barrier(2), threading.local()

    def until_both_have_written(_):
        if not getattr(waiting, "done", False):
            waiting.done = True
            written.wait(60)

    def connect():
        def before_the_first_write(request, **_):
            if request.url.endswith(name) and not sent:
                sent.append(looked.wait(60))

        client, sent = ignoring("IfMatch", "IfNoneMatch"), []
        client.meta.events.register("before-send.s3.PutObject", before_the_first_write)
        return client

    monkeypatch.setattr(
        "tracemill.storage.s3.writes.time", SimpleNamespace(sleep=until_both_have_written), raising=False
    )
    return [S3Storage(s3.uri, connect) for _ in range(2)]


def test_only_one_of_two_runs_gets_the_hold_on_a_store_that_ignores_conditions(s3, monkeypatch):
    stores = racers(s3, monkeypatch, "run.json")
    with ThreadPoolExecutor(2) as pool:
        rivals = list(pool.map(Hold.take, map(Hold, stores, "ab")))
    assert rivals.count(None) == 1


def test_racing_updates_lose_nothing_on_a_store_that_ignores_conditions(s3, monkeypatch):
    def add(storage):
        documents.update(storage, "tally.json", Tally, lambda old: Tally(old.count + 1))

    documents.write(open_storage(s3.uri), "tally.json", Tally(0))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(add, racers(s3, monkeypatch, "tally.json")))
    assert documents.read(open_storage(s3.uri), "tally.json", Tally).count == 2


def test_a_write_that_another_has_built_on_has_won_on_a_store_that_ignores_conditions(s3, monkeypatch):
    storage = S3Storage(s3.uri, lambda: ignoring("IfMatch", "IfNoneMatch"))

    def meanwhile(_):
        data, tag = storage.get_tagged("key")
        if data == b"1":
            assert storage.replace("key", b"2", tag)

    monkeypatch.setattr("tracemill.storage.s3.writes.time", SimpleNamespace(sleep=meanwhile))
    assert storage.create("key", b"1") and storage.get("key") == b"2"


def is_put(request):
    return request.method == "PUT"


def test_a_write_whose_reply_was_lost_is_known_for_our_own(s3):
    client = Connections().s3_client(None)
    client.meta.events.register_first("needs-retry.s3.PutObject", lambda attempts, **_: 0 if attempts == 1 else None)
    storage = S3Storage(s3.uri, lambda: client)
    assert storage.create("announced", b"")
    assert storage.replace("announced", b"1", storage.get_tagged("announced")[1])


def test_a_rivals_write_of_the_same_bytes_is_not(s3):
    client = Connections().s3_client(None)
    client.meta.events.register(
        "before-send.s3.PutObject",
        lambda request, **_: open_storage(s3.uri).create("key", b"") and None if request.url.endswith("/key") else None,
    )
    assert not S3Storage(s3.uri, lambda: client).create("key", b"")


def test_a_write_that_collides_is_tried_again_but_not_for_ever(s3):
    collisions = iter([True, True])

    def collides(request):
        return is_put(request) and ("/busy" in request.url or ("/key" in request.url and next(collisions, False)))

    client = Connections().s3_client(None)
    refusing(client, "ConditionalRequestConflict", collides)
    storage = S3Storage(s3.uri, lambda: client)
    assert storage.create("key", b"1") and storage.get("key") == b"1"
    with pytest.raises(StorageError, match="kept colliding"):
        storage.create("busy", b"1")


@pytest.mark.parametrize("code", ["AccessDenied", "403"])
def test_a_denial_names_the_permissions(s3, code):
    storage = S3Storage(s3.uri, lambda: refusing(Connections().s3_client(None), code, lambda _: True))
    with pytest.raises(StorageError, match="s3:ListBucket") as caught:
        storage.exists("key")
    assert "refused the credentials" not in str(caught.value)


def test_a_store_that_rejects_the_newer_checksums_works(s3):
    def too_new(request):
        if request.method == "POST":
            return "Content-MD5" not in request.headers
        return any("checksum" in name.lower() for name in request.headers)

    storage = S3Storage(s3.uri, lambda: refusing(Connections().s3_client(None), "SignatureDoesNotMatch", too_new))
    assert storage.create("key", b"1") and storage.get("key") == b"1"
    storage.delete(["key"])
    assert not storage.exists("key")


def test_amazon_keeps_the_newer_checksums_and_so_does_a_store_on_request(s3, monkeypatch):
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_supported")
    assert Connections().s3_client(None).meta.config.request_checksum_calculation == "when_supported"
    for name in ("AWS_REQUEST_CHECKSUM_CALCULATION", "AWS_ENDPOINT_URL"):
        monkeypatch.delenv(name)
    assert Connections().s3_client(None).meta.config.request_checksum_calculation == "when_supported"


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("AWS_SESSION_TOKEN", "hush\r", "AWS_SESSION_TOKEN"),
        ("AWS_ACCESS_KEY_ID", "hush\r", "AWS_ACCESS_KEY_ID"),
        ("AWS_ENDPOINT_URL", "http://me:hush@127.0.0.1:9", "has a login"),
        ("AWS_ENDPOINT_URL", "me:hush@127.0.0.1:9", "Invalid endpoint: 127.0.0.1:9"),
    ],
)
def test_a_badly_saved_secret_is_named_and_not_shown(s3, monkeypatch, variable, value, cause):
    monkeypatch.setenv(variable, value)
    with pytest.raises(FatalError, match=cause) as error:
        open_storage(s3.uri).get("key")
    assert "hush" not in "".join(traceback.format_exception(error.value))
