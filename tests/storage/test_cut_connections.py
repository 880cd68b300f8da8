"""Connections to a real S3 server that end at any byte, on the way there or back."""

import random
import threading

import pytest

from tests.support.project import not_in_ci, questions, wait_for
from tracemill.dataset.versions.writer import VersionWriter
from tracemill.recipe.connections import Connections
from tracemill.storage import StorageError, open_storage
from tracemill.storage.s3 import S3Storage


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0.02)


def tear(relay, name):
    """Cut the next PUT of such a key between its headers and its body. Returns a list that then holds the request."""
    torn = []

    def cut(data, upwards):
        if upwards and not torn and data.startswith(b"PUT ") and name.encode() in data.partition(b"\r\n")[0]:
            torn.append(data)
            return data.index(b"\r\n\r\n") + 4
        return None

    relay.cut = cut
    return torn


def cut_at_random(relay, seed, share, uploads=0):
    """Never one request twice in a row, since every client gives up at some point.

    Only so many `uploads` are cut within their body, since SeaweedFS then keeps the key locked for 19 s.
    """
    rng, cuts, quiet, lock = random.Random(seed), [], 0, threading.Lock()

    def cut(data, upwards):
        nonlocal quiet, uploads
        with lock:
            quiet -= 1
            is_body = upwards and not data.startswith((b"GET ", b"HEAD ", b"PUT ", b"POST ", b"<Delete"))
            if quiet > 0 or rng.random() > share or (is_body and not uploads):
                return None
            quiet, uploads = 8, uploads - is_body
            cuts.append(upwards)
            headers = data.find(b"\r\n\r\n") + 4
            anywhere = headers if data.startswith(b"PUT ") else len(data)
            return rng.choice([rng.randrange(anywhere), rng.randrange(headers), headers])

    relay.cut = cut
    return cuts


@pytest.mark.parametrize(
    "name", ["train-00000.parquet", "latest.json", not_in_ci("manifest.json"), not_in_ci("dataset.json")]
)
def test_a_write_that_is_cut_after_its_headers_is_made_whole(project, s3, name):
    torn = tear(s3.relay, name)
    project.set(output={"uri": s3.uri}).run()
    assert torn and len(project.rows()) == 5
    assert project.run().kind == "unchanged"


def test_a_torn_write_is_mended_on_a_store_that_ignores_the_md5(s3):
    client = Connections().s3_client(None)
    client.meta.events.register("before-parameter-build.s3.PutObject", lambda params, **_: params.pop("ContentMD5", 0))
    storage = S3Storage(s3.uri, lambda: client)
    onlooker = S3Storage(s3.uri, lambda: Connections().s3_client(None))

    def once_the_torn_write_has_landed(**_):
        if torn and not landed:
            landed.append(wait_for(lambda: (entry := onlooker.entry("key")) and not entry.size))

    client.meta.events.register("before-send.s3.PutObject", once_the_torn_write_has_landed)
    torn, landed = tear(s3.relay, "key"), []
    assert storage.create("key", b"first") and torn and storage.get("key") == b"first"
    torn, landed = tear(s3.relay, "key"), []
    assert storage.replace("key", b"second", storage.get_tagged("key")[1]) and torn
    assert storage.get("key") == b"second"


def ignoring_the_md5(s3, opaque_tags=False):
    """With `opaque_tags`, a PUT's ETag is no MD5, as in a bucket that is encrypted with KMS."""

    def disguise(parsed, **_):
        if "ETag" in parsed:
            parsed["ETag"] = parsed["ETag"][::-1]

    def reveal(params, **_):
        if "IfMatch" in params:
            params["IfMatch"] = params["IfMatch"][::-1]

    client = Connections().s3_client(None)
    client.meta.events.register("before-parameter-build.s3.PutObject", lambda params, **_: params.pop("ContentMD5", 0))
    if opaque_tags:
        client.meta.events.register("after-call.s3", disguise)
        client.meta.events.register("before-parameter-build.s3.PutObject", reveal)
    return S3Storage(s3.uri, lambda: client)


@pytest.mark.parametrize("opaque_tags", [False, True])
def test_a_torn_write_that_the_store_reports_as_a_success_is_mended(s3, opaque_tags):
    storage = ignoring_the_md5(s3, opaque_tags)
    s3.relay.answers_when_cut = True
    torn = tear(s3.relay, "key")
    assert storage.create("key", b"first") and torn and storage.get("key") == b"first"
    torn = tear(s3.relay, "key")
    assert storage.replace("key", b"second", storage.get_tagged("key")[1]) and torn
    assert storage.get("key") == b"second"
    torn = tear(s3.relay, "key")
    storage.put("key", b"third")
    assert torn and storage.get("key") == b"third"


@pytest.mark.parametrize("part", [1, 2])
def test_a_torn_part_of_a_very_large_file_is_mended(s3, tmp_path, monkeypatch, part):
    monkeypatch.setattr("tracemill.storage.s3.writes._SINGLE_PUT_BYTES", 1000)
    storage, data = open_storage(s3.uri), random.Random(0).randbytes((8 << 20) + 1000)
    (tmp_path / "shard").write_bytes(data)
    s3.relay.answers_when_cut = True
    torn = tear(s3.relay, f"partNumber={part}")
    assert storage.create("key", tmp_path / "shard") and torn and storage.get("key") == data


def test_a_large_upload_ends_though_the_first_answer_is_cut_after_its_status_line(s3):
    storage, data, cuts = open_storage(s3.uri), bytes(9 << 20), []

    def cut(data, upwards):
        if upwards or cuts:
            return None
        cuts.append(data)
        return data.index(b"\r\n") + 2

    s3.relay.cut = cut
    upload = threading.Thread(target=storage.put, args=["key", data], daemon=True)
    upload.start()
    wait_for(lambda: not upload.is_alive(), 60)
    assert cuts and storage.get("key") == data


def test_a_large_upload_that_is_refused_before_it_ends_knows_why(s3):
    def rival(request, **_):
        if request.url.endswith("/key"):
            open_storage(s3.uri).put("key", b"theirs")

    client = Connections().s3_client(None)
    client.meta.events.register("before-send.s3.PutObject", rival)
    storage = S3Storage(s3.uri, lambda: client)
    assert not storage.create("key", bytes(30 << 20)) and storage.get("key") == b"theirs"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["latest.json", not_in_ci("train-00000.parquet"), not_in_ci("dataset.json")])
def test_an_empty_object_that_a_torn_write_has_left_is_mended_without_a_server(project, server, s3, name):
    project.set(output={"uri": s3.uri}).run()
    (key,) = (key for key in project.storage.list("") if key.endswith(name))
    project.storage.put(key, b"")
    server.stop()
    project.run()
    assert len(project.rows()) == 5 and project.run().kind == "unchanged"


def test_latest_never_moves_to_a_version_whose_files_are_not_whole(project, monkeypatch):
    first, add = project.run().version, VersionWriter.add

    def add_and_lose(writer, path, *rest):
        add(writer, path, *rest)
        for key in project.storage.list("versions"):
            if key.endswith("README.md") and first not in key:
                project.storage.put(key, b"")

    monkeypatch.setattr(VersionWriter, "add", add_and_lose)
    with pytest.raises(StorageError, match=r"lacks README\.md"):
        project.prompts(questions(6)).run()
    assert project.manifest.version == first


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow), *map(not_in_ci, range(2, 8))])
def test_storage_gives_what_was_written_wherever_connections_are_cut(s3, seed):
    storage, rng, written = open_storage(s3.uri), random.Random(seed), {}
    cuts = cut_at_random(s3.relay, seed, share=0.5, uploads=min(seed, 2))
    for _ in range(40):
        key, data = f"a/{rng.randrange(8)}/file", rng.randbytes(rng.choice([1, 300, 200_000]))
        match rng.randrange(4):
            case 0:
                storage.put(key, data)
                written[key] = data
            case 1:
                assert storage.create(key, data) == (key not in written)
                written.setdefault(key, data)
            case 2 if key in written:
                assert storage.replace(key, data, storage.get_tagged(key)[1])
                written[key] = data
            case 3:
                storage.delete([key])
                written.pop(key, None)
        assert {key: entry.size for key, entry in storage.list("a").items()} == {k: len(v) for k, v in written.items()}
        assert storage.exists(key) == (key in written)
        if key in written:
            with storage.open(key) as stream:
                assert stream.read(len(written[key])) == storage.get(key) == written[key]
    assert min(cuts.count(True), cuts.count(False)) > 5


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.slow), *map(not_in_ci, range(1, 8))])
def test_runs_publish_whole_versions_wherever_connections_are_cut(project, server, s3, seed):
    project.set(output={"uri": s3.uri, "exports": ["messages"]})
    cuts = cut_at_random(s3.relay, seed, share=0.1)
    project.run()
    project.prompts(questions(8)).run()
    project.assert_matches(server.ledger, 8)
    assert len(cuts) > 20
