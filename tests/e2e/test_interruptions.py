"""Interrupt real SGLang in mid-reply, and the published ids are still those of an undisturbed run."""

import json
import os
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import requests

from tests.support.project import TRACEMILL, Project, cli, wait_for
from tests.support.routers import router_before
from tracemill.dataset.runs.progress import all_progress
from tracemill.launch.agent.folder import ServerFolder
from tracemill.steps.run import current_run

pytestmark = pytest.mark.slow

PROMPTS = ["Write a long story about a lighthouse keeper.", "Explain in detail how bread is made."]
CUT_REPLIES_ARE_KEPT = {"max_truncated": 1, "checks": {"truncated": "keep", "repetition": "keep"}}
TOKENS = 110
ROUTER_TIMEOUT = 4


class KillingProxy(ThreadingHTTPServer):
    """Stands before SGLang, and kills it once the client has had the first ids of the reply to one prompt.

    It sees the reply go by, so the kill falls in mid-reply however fast or slow the machine is.
    """

    def __init__(self, state, prompt_ids):
        super().__init__(("127.0.0.1", 0), Forwarder)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.target = state.command.url
        self.victim = state.server.pid
        self.prompt_ids = prompt_ids
        self.tokens_before_the_kill = None
        self.later_prompts = []
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Forwarder(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def forward(self):
        proxy = self.server
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.loads(data) if data else None
        prompt_ids = body.get("input_ids") if body and body.get("stream") else None
        if proxy.tokens_before_the_kill:
            proxy.later_prompts.append(prompt_ids)
        doomed = prompt_ids == proxy.prompt_ids and not proxy.tokens_before_the_kill
        if doomed:
            body["sampling_params"]["stream_interval"] = 8  # the client's choice depends on the machine's pace
        headers = {name: value for name, value in self.headers.items() if name == "Authorization"}
        try:
            answer = requests.request(self.command, proxy.target + self.path, json=body, headers=headers, stream=True)
        except requests.ConnectionError:
            return  # SGLang is restarting, so the client's connection closes too
        with answer:
            self.send_response(answer.status_code)
            self.send_header("Content-Type", answer.headers.get("Content-Type", "text/plain"))
            self.end_headers()
            if doomed:
                self.pass_some_on_and_kill(answer)
            else:
                self.wfile.writelines(answer.iter_content(None))

    def pass_some_on_and_kill(self, answer):
        for event in filter(None, answer.iter_lines(chunk_size=None)):
            self.wfile.write(event + b"\n\n")
            tokens = json.loads(event.removeprefix(b"data: "))["meta_info"]["completion_tokens"]
            if tokens >= 8:
                self.server.tokens_before_the_kill = tokens
                os.kill(self.server.victim, signal.SIGKILL)
                return

    do_GET = do_POST = forward


@pytest.mark.xdist_group("sglang")
def test_a_reply_goes_on_from_its_ids_after_sglang_is_killed(sglang, smol, tmp_path, monkeypatch):
    monkeypatch.setenv("TRACEMILL_HOME", str(sglang.home))
    project = Project(tmp_path, smol).prompts(PROMPTS[:1])
    project.set(sampling={"temperature": 0, "max_new_tokens": 24}, validate=CUT_REPLIES_ARE_KEPT)
    project.attach(sglang).run()
    (calm,) = project.rows()
    prompt_tokens = calm["prompt_tokens"]

    (server,) = ServerFolder.launched()
    before = server.state()
    with KillingProxy(before, calm["input_ids"][:prompt_tokens]) as proxy:
        try:
            project.set(output={"uri": "disturbed"}).attach(proxy).run()
        finally:
            proxy.shutdown()

    (disturbed,) = project.rows()
    assert server.state().start_id != before.start_id
    assert proxy.tokens_before_the_kill < calm["output_tokens"]
    assert calm["input_ids"][: prompt_tokens + proxy.tokens_before_the_kill] in proxy.later_prompts
    assert (disturbed["input_ids"], disturbed["loss_mask"]) == (calm["input_ids"], calm["loss_mask"])
    assert project.manifest.replay.status == "agrees"


@pytest.mark.lengthy
def test_killing_the_server_and_then_the_client_with_and_without_a_router(smol, tmp_path, monkeypatch):
    settings = {"sampling": {"temperature": 0, "max_new_tokens": TOKENS}, "validate": CUT_REPLIES_ARE_KEPT}
    calm = Project(tmp_path, smol, "calm").prompts(PROMPTS).set(server={"launch": {"device": "cpu"}}, **settings)
    subprocess.run([TRACEMILL, "server", "start", calm.path], check=True)
    calm.run()
    expected = sorted(row["input_ids"] for row in calm.rows())
    assert min(row["output_tokens"] for row in calm.rows()) > TOKENS * 3 // 4
    (server,) = ServerFolder.launched()

    def arrived(project):
        run = current_run(project.storage, None)
        return sum(progress.tokens for progress in all_progress(run.folder)) if run else 0

    def is_ready_again(before):
        now = server.state()
        return now.start_id != before.start_id and now.phase == "ready"

    def disturbed(name, url):
        project = Project(tmp_path, smol, name).prompts(PROMPTS).set(**settings)
        project.set(server={"urls": [url], "hang_timeout": 8})
        with subprocess.Popen([TRACEMILL, "run", project.path]) as client:
            try:
                wait_for(lambda: arrived(project) > 10, 180)
                before = server.state()
                os.kill(before.server.pid, signal.SIGKILL)
                wait_for(lambda: is_ready_again(before), 240)
                kept = arrived(project)
                wait_for(lambda: arrived(project) > kept + 20, 180)
                pieces = project.storage.list("work/unfinished").keys()
                wait_for(lambda: project.storage.list("work/unfinished").keys() - pieces)
            finally:
                client.kill()
        project.run()
        manifest = project.manifest
        assert sorted(row["input_ids"] for row in project.rows()) == expected
        assert len(manifest.servers) >= 3 and manifest.replay.status == "agrees"
        assert 0 < arrived(project) < 2 * TOKENS - 30

    url = server.state().command.url
    disturbed("direct", url)
    key = cli("server", "key").strip()
    monkeypatch.setenv("SGLANG_API_KEY", key)
    with router_before(url, timeout=ROUTER_TIMEOUT, key=key) as router:
        disturbed("routed", router)
