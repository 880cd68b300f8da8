"""What reading a remote source costs, and what becomes of a server's rate limit."""

import errno
import io
import os
import random
import signal
import subprocess
import threading
import time
from email.utils import formatdate
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.project import TRACEMILL, cli, wait_for
from tracemill.errors import Stopped, TracemillError
from tracemill.recipe import Source
from tracemill.recipe.connections import Connections
from tracemill.sources.places import sampling
from tracemill.sources.places.locate import locate
from tracemill.sources.places.sampling import Sampler

HUB_LIMIT = {"RateLimit": '"resolvers";r=0;t=280', "RateLimit_Policy": '"fixed window";"resolvers";q=3000;w=300'}


def parquet(rows, group, **columns):
    rng, sink = random.Random(0), io.BytesIO()
    prompts = [f"Row {n}" for n in range(rows)]
    table = pa.table({"prompt": prompts, "solution": [rng.randbytes(1000).hex() for _ in prompts], **columns})
    pq.write_table(table, sink, row_group_size=group)
    return sink.getvalue()


def sample(path, count, stop=None):
    files = locate(Source(path=str(path)), Connections(), None, stop or threading.Event()).files()
    return [(number, row) for _, number, row in islice(Sampler(files).rows(0, count), count)]


def hub_env(hub, tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    return env | {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_DISABLE_TELEMETRY": "1"}


class Waits(threading.Event):
    """A run's `stop`, which notes how long each wait would be, and doesn't wait."""

    def __init__(self):
        super().__init__()
        self.seconds = []

    def wait(self, timeout=None):
        self.seconds.append(timeout)
        return False


@pytest.mark.parametrize("ranges", [True, False])
def test_a_sample_that_takes_many_passes_fetches_its_file_once(hub, tmp_path, monkeypatch, ranges):
    monkeypatch.setattr(sampling, "_HELD_BYTES", 1 << 20)
    data = hub.web["/p.parquet"] = parquet(4000, group=1000)
    hub.ranges = ranges
    (tmp_path / "p.parquet").write_bytes(data)
    rows = sample(f"{hub.url}/p.parquet", 2000)
    assert rows == sample(tmp_path / "p.parquet", 2000)
    assert [number for number, _ in rows[::400]] == [777, 65, 846, 1466, 2638]  # data sets depend on this order
    if ranges:
        # Parquet's reader takes a file's last 64 kB for its footer.
        assert not hub.downloads and hub.bytes_in_ranges <= len(data) + (64 << 10) and hub.requests_for_ranges == 6
    else:
        assert len(hub.downloads) == 2  # the question whether it serves ranges is answered with the file, unread


def test_a_full_disk_is_not_blamed_on_the_file(hub, monkeypatch):
    class Full(io.BytesIO):
        def write(self, _):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(sampling, "TemporaryFile", lambda **_: Full())
    hub.web["/p.parquet"] = parquet(10, group=5)
    with pytest.raises(TracemillError, match=r"downloads: No space left.*TRACEMILL_HOME"):
        sample(f"{hub.url}/p.parquet", 5)


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize(
    ("headers", "least", "most"),
    [
        (HUB_LIMIT, 280, 281),
        ({"Retry_After": "120", "RateLimit": '"api";r=7;t=280'}, 120, 121),
        ({"Retry_After": "date"}, 100, 601),
        ({"Retry_After": "soon"}, 0.1, 1),
    ],
)
def test_each_request_waits_as_long_as_a_rate_limit_asks(hub, caplog, ranges, headers, least, most):
    if headers.get("Retry_After") == "date":
        headers = {"Retry_After": formatdate(time.time() + 600, usegmt=True)}
    refused, stop = set(), Waits()

    def the_first_time(_, request):
        if request.get("Range") not in refused:
            refused.add(request.get("Range"))
            return headers
        return None

    hub.web["/p.parquet"], hub.ranges = parquet(10, group=5), ranges
    files = locate(Source(path=f"{hub.url}/p.parquet?sig=hush"), Connections(), None, stop).files()
    hub.limits = the_first_time
    assert len(list(Sampler(files).rows(0, 10))) == 10 and bool(hub.downloads) != ranges
    assert len(stop.seconds) == len(refused) > 1 and all(least <= seconds <= most for seconds in stop.seconds)
    assert "takes no more requests" in caplog.text and "hush" not in caplog.text


def test_a_limit_of_hours_is_not_waited_for(hub):
    hub.limits = lambda *_: {"Retry_After": "7200"}
    with pytest.raises(TracemillError, match="no more requests for the next 7,200 s"):
        sample(f"{hub.url}/p.parquet", 5, stop := Waits())
    assert not stop.seconds


def test_a_stop_ends_the_wait(hub):
    stop = threading.Event()
    hub.web["/p.parquet"] = parquet(10, group=5)
    hub.limits = lambda _, request: (stop.set() or HUB_LIMIT) if "Range" in request else None
    with pytest.raises(Stopped):
        sample(f"{hub.url}/p.parquet", 5, stop)


@pytest.mark.slow
def test_the_hubs_limit_is_announced_and_a_signal_ends_the_wait(project, hub, tmp_path):
    def limits(path, request):
        if path.startswith("/api") and not refused:
            refused.append(path)
            return {"RateLimit": '"api";r=0;t=1'}
        return HUB_LIMIT if "Range" in request else None

    refused, log = [], tmp_path / "log"
    hub.push("some/set", {"data/train-0.parquet": parquet(10, group=5)})
    hub.limits = limits
    command = [TRACEMILL, "check", project.set(sources=[{"hub": "some/set", "limit": 5, "shuffle": True}]).path]
    with log.open("w") as file:
        check = subprocess.Popen(command, env=hub_env(hub, tmp_path), stdout=file, stderr=file)
    try:
        wait_for(lambda: "for the next 280 s" in log.read_text() or check.poll() is not None, 200)
        check.send_signal(signal.SIGTERM)
        assert check.wait(60) == 1
    finally:
        check.kill()
    assert "The Hub takes no more requests for the next 1 s" in log.read_text()
    assert "Stopped on request" in log.read_text() and not hub.downloads


@pytest.mark.slow
def test_held_out_rows_in_the_hubs_training_split_need_a_choice(project, hub, tmp_path):
    def check(status=0, **options):
        path = project.set(sources=[{"hub": "some/set", **options}]).path
        return cli("check", path, status=status, env=hub_env(hub, tmp_path))

    mixed = parquet(5, group=5, split=["train", "train", "train", "test", "dev"])
    hub.push("some/set", {"data/train-0.parquet": mixed, "data/test-0.parquet": parquet(7, group=7)})
    assert "held-out rows would be trained on" in check(status=1)
    assert "Work left: 3 of 3" in check(split="train")
    assert "set: 12 rows" in check(split="all")
