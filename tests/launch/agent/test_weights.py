"""What an interrupted download leaves in the Hugging Face cache, with the Hub's real client."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support import hub as hubs
from tests.support.project import wait_for
from tracemill.errors import Stopped
from tracemill.launch.agent import weights
from tracemill.launch.agent.environment import Interpreter
from tracemill.model.weight_files import WeightFile


def test_a_stopped_download_removes_its_parts_and_those_of_killed_ones_and_no_others(tmp_path, monkeypatch):
    hub, data, stop = hubs.Hub(), b"weights" * 100, threading.Event()
    commit = hub.push("org/model", {"config.json": b"{}", "model.safetensors": data})
    ended = threading.Event()
    send_file = hubs.Handler.send_file

    def stall(handler, name, *rest, **headers):
        if handler.command == "GET" and name == "model.safetensors":
            ended.wait()
        else:
            send_file(handler, name, *rest, **headers)

    monkeypatch.setattr(hubs.Handler, "send_file", stall)
    blobs = tmp_path / "models--org--model/blobs"
    blobs.mkdir(parents=True)
    of_others = {"a.00000001.incomplete", "a.00000002.incomplete", "a.00000002.incomplete.tracemill-running"}
    of_the_killed = {"a.00000003.incomplete", "a.00000003.incomplete.tracemill-killed"}
    for name in of_others | of_the_killed:
        (blobs / name).touch()
        if "running" not in name:
            os.utime(blobs / name, (0, 0))
    interpreter = Interpreter(sys.executable, {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path)})
    model = weights.HubModel("org/model", commit, "pointer", ["config.json"], token=None)
    wanted = [WeightFile("model.safetensors", len(data), hubs.blob(data))]
    with ThreadPoolExecutor() as pool:
        downloading = pool.submit(weights.download, interpreter, model, wanted, stop)
        try:
            wait_for(lambda: downloading.done() or list(blobs.glob(f"{hubs.blob(data)}.*.incomplete")))
        finally:
            stop.set()
    ended.set()
    hub.shutdown()
    assert isinstance(downloading.exception(), Stopped)
    assert {path.name for path in blobs.glob("*incomplete*")} == of_others
