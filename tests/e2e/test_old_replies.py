"""Old replies of two real models, made by speculators' own command and logged by SGLang, and scored by one of them."""

import json
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import requests

import tracemill
from tests.e2e.test_other_weights import served
from tests.support.project import Project
from tests.support.scripted import load_tokenizer
from tests.trainers.on_cpu import Trainers
from tracemill.dataset.imports import all_imports
from tracemill.errors import FatalError
from tracemill.steps.importing import import_replies

pytestmark = [pytest.mark.lengthy, pytest.mark.timeout(5400)]

LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
KEY = "sk-importing"
TOKENS = 96
TASKS = ("Explain {}.", "Write a short story about {}.", "Give three facts about {}.")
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
PROMPTS = [task.format(topic) for task in TASKS for topic in TOPICS][:24]
SAMPLING = {"temperature": 1, "top_p": 1, "top_k": -1}  # the hardest to tell, since any token may be drawn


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
    """Serves the model, whose replies are then in `out.jsonl` and in `log/`."""
    logging = {"log_requests": True, "log_requests_level": 3, "log_requests_format": "json"}
    with served(folder, model, **logging, log_requests_target=str(folder / "log")) as server:
        rows = [{"id": n, "messages": [{"role": "user", "content": text}]} for n, text in enumerate(PROMPTS)]
        (folder / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
        with as_vllm(server["urls"][0]) as url:
            command = ["-m", "speculators", "regenerate-responses", f"--endpoint={url}/v1/chat/completions"]
            command += [f"--model={model}", "--dataset=in.jsonl", "--outfile=out.jsonl", f"--max-tokens={TOKENS}"]
            Trainers(folder).python(*command, f"--sampling-params={json.dumps(SAMPLING)}")
        yield server


def imported(folder, model, server):
    """A project that has taken the replies in this folder, and so has nothing to generate."""
    project = Project(folder / "set", model).prompts(PROMPTS)
    project.set(server=server, sampling=SAMPLING | {"max_new_tokens": TOKENS})
    project.set(validate={"max_truncated": 1, "checks": {"truncated": "keep"}})
    assert import_replies(project.recipe, [folder / "out.jsonl"], apply=True).imported == len(PROMPTS)
    # The log has the same replies, so it adds none, though each prompt now has room for a second.
    again = import_replies(project.set(sampling={"samples": 2}).recipe, list((folder / "log").iterdir()))
    assert {left.reason: left.replies for left in again.left}["the same reply is stored already"] == len(PROMPTS)
    return project.set(sampling={"samples": 1})


@pytest.fixture
def larger(tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_API_KEY", KEY)
    with with_old_replies(tmp_path / "larger", LARGER):
        return tmp_path / "larger"


def test_the_models_own_replies_are_published_and_a_larger_models_stop_the_run(smol, larger, tmp_path):
    own = tmp_path / "own"
    with with_old_replies(own, smol) as server:
        with pytest.raises(FatalError, match=r"can't be taken for this model's.*less likely") as refusal:
            imported(larger, smol, server).run()
        print(refusal.value)
        project = imported(own, smol, server)
        project.run()
    print(all_imports(project.storage)[0].imported.finding)
    old = [json.loads(line)["input_ids"] for line in (own / "out.jsonl").read_text().splitlines()]
    assert sorted(row["input_ids"] for row in project.rows()) == sorted(old)
    assert project.manifest.spending.published == 0


def with_texts(folder, model, server, uri):
    """A project that has taken the replies in this folder as text, as a script with OpenAI's client keeps them."""
    tokenizer = load_tokenizer(model)
    rows = []
    for row in map(json.loads, (folder / "out.jsonl").read_text().splitlines()):
        start = row["loss_mask"].index(1)
        asked, reply = tokenizer.decode(row["input_ids"][:start]), row["input_ids"][start:]
        rows.append(
            {
                "prompt": next(prompt for prompt in PROMPTS if prompt in asked),
                "content": tokenizer.decode(reply, skip_special_tokens=True),
                "finish_reason": "stop" if reply[-1] == tokenizer.eos_token_id else "length",
            }
        )
    project = Project(folder / "texts", model).prompts(PROMPTS).prompts(rows, "old.jsonl")
    project.set(server=server, sampling=SAMPLING | {"max_new_tokens": TOKENS}, output={"uri": uri})
    project.set(validate={"max_truncated": 1, "checks": {"truncated": "keep"}})
    untold = project.prompts([row | {"finish_reason": None} for row in rows], "untold.jsonl").folder / "untold.jsonl"
    project.set(sampling={"max_new_tokens": 2 * TOKENS})
    found = import_replies(project.recipe, [untold], sampling="recipe", retokenize=True).cut
    cut = sum(row["finish_reason"] == "length" for row in rows)
    print(f"{cut} were cut, and {found} count as cut without a finish_reason")
    assert 0 < cut <= found <= cut + 3  # a reply may also have ended just before the limit
    project.set(sampling={"max_new_tokens": TOKENS})
    account = import_replies(
        project.recipe, [project.folder / "old.jsonl"], sampling="recipe", retokenize=True, apply=True
    )
    assert account.retokenized == len(PROMPTS), account.left
    return project


def test_texts_are_told_apart_too_and_count_towards_a_target_on_s3(smol, larger, tmp_path, s3):
    own = tmp_path / "own"
    with with_old_replies(own, smol) as server:
        with pytest.raises(FatalError, match=r"can't be taken for this model's.*less likely") as refusal:
            with_texts(larger, smol, server, f"{s3.uri}/larger").run()
        print(refusal.value)
        project = with_texts(own, smol, server, f"{s3.uri}/own")
        project.prompts([f"Describe {number} {topic}." for number in range(2, 22) for topic in TOPICS] + PROMPTS)
        rows = {}
        for target in (4000, 6000):
            project.set(sources=[{"path": "set.jsonl", "tokens": target}]).run()
            earlier, rows = rows, {row["id"]: row for row in project.rows()}
            published = sum(row["output_tokens"] for row in rows.values())
            print(target, published, project.manifest.spending)
            assert target <= published < target + TOKENS and earlier.items() <= rows.items()
    print(all_imports(project.storage)[0].imported.finding)
    assert Counter(row["origin"] for row in rows.values())["retokenized"] == len(PROMPTS) < len(rows)
    assert len(tracemill.load(project.recipe.uri)) == len(rows)
