"""Old replies of two real models, made by speculators' own command and logged by SGLang, and scored by one of them."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import requests

from tests.e2e.test_other_weights import served
from tests.support.project import Project
from tests.trainers.on_cpu import Trainers
from tracemill.dataset.imports import all_imports
from tracemill.errors import FatalError
from tracemill.steps.importing import import_replies

pytestmark = [pytest.mark.lengthy, pytest.mark.timeout(5400)]

LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
KEY = "sk-importing"
TOKENS = 96
TASKS = ("Explain {}.", "Write a short story about {}.", "Give three facts about {}.", "Why do people study {}?")
TOPICS = (
    "tides",
    "bread",
    "chess",
    "volcanoes",
    "inflation",
    "sorting a list",
    "bees",
    "Rome",
    "sleep",
    "prime numbers",
)
PROMPTS = [task.format(topic) for task in TASKS for topic in TOPICS]
# Each with the number of prompts that it is used for.
SAMPLINGS = {
    "plain": ({"temperature": 1, "top_p": 1, "top_k": -1}, 40),
    "usual": ({"temperature": 0.6, "top_p": 0.95, "top_k": 20}, 16),
    "greedy": ({"temperature": 0, "top_p": 1, "top_k": -1}, 8),
}


@contextmanager
def as_vllm(url):
    """speculators looks for the ids where vLLM puts them, so this passes SGLang's answers on with those moved."""

    class Relay(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            answer = requests.post(url + self.path, json=body, headers={"Authorization": f"Bearer {KEY}"}).json()
            (choice,) = answer["choices"]
            answer["prompt_token_ids"] = choice.pop("prompt_token_ids")
            choice["token_ids"] = choice.pop("response_token_ids")
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{relay.server_port}"
        relay.shutdown()


@contextmanager
def with_old_replies(folder, model):
    """Serves the model. Its replies in each sampling are then in `out.jsonl`, and in the log."""
    logging = {"log_requests": True, "log_requests_level": 3, "log_requests_format": "json"}
    with served(folder, model, **logging, log_requests_target=str(folder / "log")) as server:
        rows = [{"id": n, "messages": [{"role": "user", "content": text}]} for n, text in enumerate(PROMPTS)]
        (folder / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
        trainers = Trainers(folder)
        with as_vllm(server["urls"][0]) as url:
            for name, (sampling, count) in SAMPLINGS.items():
                command = ["-m", "speculators", "regenerate-responses", f"--endpoint={url}/v1/chat/completions"]
                command += [f"--model={model}", "--dataset=in.jsonl", f"--outfile={name}.jsonl", f"--limit={count}"]
                trainers.python(*command, f"--max-tokens={TOKENS}", f"--sampling-params={json.dumps(sampling)}")
        yield server


def test_the_models_own_replies_are_published_and_a_larger_models_stop_the_run(smol, tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_API_KEY", KEY)
    with with_old_replies(tmp_path / "larger", LARGER):
        pass
    with with_old_replies(tmp_path / "own", smol) as server:
        verdicts = {}
        for name, (sampling, count) in SAMPLINGS.items():
            for maker in ("own", "larger"):
                project = Project(tmp_path / f"{name}-{maker}", smol).prompts(PROMPTS[:count])
                checks = {"truncated": "keep", "repetition": "keep"}
                project.set(server=server, sampling=sampling | {"max_new_tokens": TOKENS})
                project.set(validate={"max_truncated": 1, "checks": checks})
                output = tmp_path / maker / f"{name}.jsonl"
                assert import_replies(project.recipe, list((tmp_path / maker / "log").iterdir())).imported == count
                assert import_replies(project.recipe, [output], apply=True).imported == count
                try:
                    project.run()
                except FatalError as error:
                    assert "can't be taken for this model's" in str(error)
                    verdicts[name, maker] = "stopped"
                else:
                    old = [json.loads(line)["input_ids"] for line in output.read_text().splitlines()]
                    assert sorted(row["input_ids"] for row in project.rows()) == sorted(old)
                    assert project.manifest.spending.published == 0
                    verdicts[name, maker] = "published"
                print(name, maker, all_imports(project.storage)[0].imported.finding, flush=True)
    assert verdicts == {(name, maker): "published" if maker == "own" else "stopped" for name, maker in verdicts}
