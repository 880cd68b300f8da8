"""Whatever the server does, only true replies are stored, and none is lost."""

import os
import re
import signal
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.project import TRACEMILL, not_in_ci, questions, wait_for
from tests.support.scripted import FAULTS
from tracemill.dataset import journal
from tracemill.dataset.runs.progress import chunk_progress
from tracemill.errors import FatalError, TracemillError
from tracemill.steps.generate import generate
from tracemill.steps.publish import publish
from tracemill.steps.run import current_run
from tracemill.steps.validate import validate
from tracemill.storage import StorageError


def stored(project):
    storage = project.storage
    return [
        trace.generation for file in journal.compact(storage) for trace in journal.read_traces(storage, file).values()
    ]


def conversations_left(project):
    progress = chunk_progress(current_run(project.storage, None).folder, 0)
    return progress and sum(progress.left.values())


@pytest.fixture
def background():
    with ThreadPoolExecutor() as pool:
        yield pool.submit


def test_a_fifth_of_replies_faulty(project, server):
    server.b.fault_rate = 0.2
    project.prompts(questions(300)).set(generate={"chunk_size": 70}).run()
    project.assert_matches(server.ledger, 300)
    assert set(server.faults) == set(FAULTS)
    assert len(stored(project)) == len(server.ledger) == 300
    rids = [request["rid"] for request in server.requests]
    assert len(set(rids)) == len(rids) and len(set(map(len, rids))) == 1


@pytest.mark.slow
def test_a_request_that_always_goes_wrong_is_quarantined_for_this_run_only(project, server):
    project.prompts([*questions(9), "[nan]", "[refuse]"]).run()
    errors = sorted(row["error"] for row in project.rows("quarantine/"))
    assert "NaN happened" in errors[0] and errors[1] == "HTTP 400: No."
    project.prompts([*questions(9), "[refuse]"]).run()
    sent = len(server.requests)
    assert project.run().kind == "unchanged"
    assert len(server.requests) == sent + 1


@pytest.mark.parametrize(
    ("behaviour", "message"),
    [
        ({"flags": {"version": "0.5.4.post2"}}, "it is SGLang 0.5.4.post2. Upgrade it to 0.5.5 or later"),
        ({"flavor": "router"}, "If it is SGLang before 0.5.5, upgrade it"),
    ],
)
def test_a_release_that_leads_its_output_with_prompt_ids_is_refused(project_for, behaviour, message):
    project, server = project_for("qwen3", leads_with_prompt=True, **behaviour)
    with pytest.raises(FatalError, match=message):
        project.run()
    assert not server.requests


@pytest.mark.parametrize("reserved", [0, 8], ids=["plain", "eagle"])
def test_a_router_tells_its_context_only_by_refusing(project_for, reserved):
    project, server = project_for("qwen3", flavor="router", context=300, reserved=reserved)
    project.prompts([*questions(9), "[long]"]).run()
    project.assert_matches(server.ledger, 9)
    assert project.reasons() == {"[long]": ["truncated"]}
    assert len(project.rows("quarantine/")[0]["input_ids"]) == 300 - reserved - 1


def test_a_rejected_key_fails_the_task_for_good(project, server):
    run = project.prompts(["[denied]"]).planned()
    server.b.gate_file = str(project.path)
    with pytest.raises(FatalError, match=r"HTTP 401.*SGLANG_API_KEY"):
        generate(run, 0)
    assert len(server.requests) == 1


def test_a_key_may_end_in_a_line_break_but_not_hold_one(project, server, monkeypatch):
    server.b.api_key = "sk-hush"
    monkeypatch.setenv("SGLANG_API_KEY", "sk-\nhush")
    with pytest.raises(FatalError, match="API key in SGLANG_API_KEY has a line break"):
        project.run()
    monkeypatch.setenv("SGLANG_API_KEY", "sk-hush\r\n")
    assert project.run().kind == "published"


def test_weights_that_change_under_a_run_stop_it(project, server, background):
    server.b.delay = 0.3
    running = background(project.run)
    wait_for(lambda: server.requests)
    server.b.weight_version = "step-100"
    with pytest.raises(FatalError, match="changed its weights"):
        running.result()
    assert not stored(project)


def test_a_slow_reply_is_no_hang(project, server):
    project.prompts(["[slow]"]).set(server={"hang_timeout": 0.5, "outage_timeout": 0.5}).run()
    assert len(server.requests) == 1


@pytest.mark.parametrize(("flavor", "healthy"), [("sglang", False), ("sglang", True), ("vllm", True)])
def test_work_moves_off_a_hung_server(project, server, serve, background, flavor, healthy):
    other = serve(delay=0.2, healthy_while_hung=healthy, flavor=flavor)
    server.b.delay = 0.2
    project.prompts(questions(40)).attach(server, other).set(server={"hang_timeout": 1}, generate={"concurrency": 4})
    running = background(project.run)
    wait_for(lambda: other.ledger)
    other.b.hung = True
    running.result()
    project.assert_matches(server.ledger + other.ledger, 40)
    assert other.aborted or flavor == "vllm"


def test_work_returns_to_a_recovered_server_after_preflight(project, server, serve, background):
    other = serve(delay=0.1)
    server.b.delay = 0.1
    project.prompts(questions(100)).attach(server, other).set(server={"hang_timeout": 1}, generate={"concurrency": 2})
    running = background(project.run)
    wait_for(lambda: other.ledger)
    other.stop()
    before = len(server.ledger)
    wait_for(lambda: len(server.ledger) > before + 4)
    preflights, replies = other.preflights, len(other.ledger)
    other.start()
    running.result()
    assert other.preflights == preflights + 1 and len(other.ledger) > replies
    project.assert_matches(server.ledger + other.ledger, 100)


def test_another_model_on_a_recovered_port_gets_no_work(project, server, background):
    server.b.delay = 0.2
    running = background(project.set(server={"hang_timeout": 1}).run)
    wait_for(lambda: server.requests)
    server.stop()
    server.b.name = "someone/else"
    server.start()
    with pytest.raises(FatalError, match="serves someone/else"):
        running.result()
    assert not server.ledger


def test_an_outage_that_lasts_fails_the_task_and_blames_no_prompt(project, server, background):
    server.b.delay = 0.2
    running = background(project.set(server={"hang_timeout": 1, "outage_timeout": 1}).run)
    wait_for(lambda: server.requests)
    server.stop()
    with pytest.raises(TracemillError, match="No server has answered") as caught:
        running.result()
    assert not isinstance(caught.value, FatalError) and not stored(project)


def test_a_server_that_fails_every_request_blames_no_prompt(project, server):
    server.b.always = "503"
    with pytest.raises(TracemillError, match="has failed every request"):
        project.set(server={"outage_timeout": 1}).run()
    assert not stored(project)


@pytest.mark.parametrize(("poison", "most_crashes"), [("[crash]", 3), ("[crash-late]", 6)])
def test_a_prompt_that_crashes_the_server_is_isolated(project, server, poison, most_crashes):
    server.b.delay = 0.15
    project.prompts([*questions(30), poison]).set(server={"hang_timeout": 1}).run()
    assert project.reasons() == {poison: ["request_failed"]}
    project.assert_matches(server.ledger, 30)
    assert server.crashes <= most_crashes


def test_a_conversation_stays_on_the_server_that_has_its_prefix_cached(project, server, serve):
    other = serve(delay=0.02)
    rows = [
        {"messages": [{"role": role, "content": f"Case {n}."} for role in ("user", "assistant", "user")]}
        for n in range(20)
    ]
    project.prompts(rows).attach(server, other).run()
    for each in (server, other):
        assert set(Counter(re.search(r"Case \d+", sent["text"])[0] for sent in each.requests).values()) <= {2}


def test_a_long_prompt_is_rendered_as_a_short_one_is(project, server):
    server.b.context = 20_000
    project.prompts(["z" * 12_000]).run()
    project.assert_matches(server.ledger, 1)
    assert "z" * 12_000 in server.requests[0]["text"]


def test_two_attempts_at_once_give_no_duplicate_rows(project, server, background):
    server.b.delay = 0.1
    chats = [
        {"messages": [{"role": role, "content": q} for role in ("user", "assistant", "user")]} for q in questions(20)
    ]
    run = project.prompts(chats).planned()
    for attempt in [background(generate, run, 0), background(generate, run, 0)]:
        attempt.result()
    validate(run)
    publish(run)
    assert len(stored(project)) > 40
    rows = sorted(project.rows(), key=lambda row: (row["conversation_id"], row["turn"]))
    assert [row["turn"] for row in rows] == [0, 1] * 20
    assert all(
        second["messages"][1] == first["messages"][1] for first, second in zip(rows[::2], rows[1::2], strict=True)
    )


def test_a_finished_generation_reaches_storage_while_its_chunk_goes_on(project, server, s3, background):
    server.b.gate_file = str(project.folder / "gate")
    (project.folder / "gate").touch()
    running = background(project.prompts(["Quick", "[gated]"]).set(output={"uri": s3.uri}).run)
    wait_for(lambda: server.ledger)
    wait_for(lambda: project.storage.list("work/journal"))
    (project.folder / "gate").unlink()
    running.result()


@pytest.mark.slow
def test_generation_goes_on_while_s3_is_away(project, server, s3, background, own_home):
    server.b.delay = 0.1
    project.prompts(questions(60)).set(output={"uri": s3.uri}, generate={"concurrency": 2})
    running = background(project.run)
    wait_for(lambda: server.ledger)
    s3.relay.away = True
    wait_for(lambda: len(server.ledger) == 60 and list(own_home.glob("spool/**/*.seg")))
    s3.relay.away = False
    running.result()
    project.assert_matches(server.ledger, 60)
    assert len(server.ledger) == 60 and not list(own_home.glob("spool/**/*.seg"))


@pytest.mark.slow
def test_the_spool_outlives_a_task_that_gave_up_on_s3(project, server, s3, background):
    server.b.delay = 0.3
    running = background(project.set(output={"uri": s3.uri}, server={"outage_timeout": 1}).run)
    wait_for(lambda: server.requests)
    s3.relay.away = True
    with pytest.raises(StorageError, match="Finished generations wait in"):
        running.result()
    s3.relay.away = False
    server.stop()
    project.run()
    project.assert_matches(server.ledger, 5)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stores_what_is_finished_and_frees_the_server(project, server, number):
    server.b.gate_file = str(project.path)
    project.prompts(questions(5) + questions(3, "[gated]"))
    with subprocess.Popen([TRACEMILL, "run", project.path], stderr=subprocess.PIPE, text=True) as process:
        wait_for(lambda: len(server.running) == 3 and conversations_left(project) == 3)
        os.kill(process.pid, number)
        assert process.wait(60) == 1  # the gated replies never end
        assert process.stderr.read().endswith("run again to resume.\n")
    assert len(stored(project)) == 5
    assert not server.running and len(server.aborted) == 3


def test_a_stop_ends_a_chunk_that_is_still_waiting_for_its_server(project, server):
    run = project.planned()
    server.stop()
    threading.Timer(0.5, run.stop.set).start()
    with pytest.raises(TracemillError, match="Stopped"):
        generate(run, 0)


def test_a_server_that_hangs_in_preflight_fails_the_task(project, server):
    server.b.hung = server.b.healthy_while_hung = True
    with pytest.raises(TracemillError, match="it makes no progress"):
        project.set(server={"hang_timeout": 1}).run()


@pytest.mark.slow
def test_an_s3_outage_across_chunks_fails_none(project, server, s3, background, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds, sleep=time.sleep: sleep(min(seconds, 0.1)))  # boto3's backoff
    server.b.delay = 0.2
    project.prompts(questions(40)).set(output={"uri": s3.uri}, generate={"concurrency": 2, "chunk_size": 4})
    running = background(project.run)
    wait_for(lambda: len(server.ledger) >= 5)
    server.b.hung = True  # until the next chunk is ready, however slow this machine is
    try:
        run = current_run(project.storage, None)
        wait_for(lambda: (third := chunk_progress(run.folder, 2)) and any(each.up for each in third.servers))
        s3.relay.away, server.b.hung = True, False
        wait_for(lambda: len(server.ledger) >= 12)
    finally:
        s3.relay.away = server.b.hung = False
    running.result()
    project.assert_matches(server.ledger, 40)
    assert len(server.ledger) == 40


@pytest.mark.slow
@pytest.mark.parametrize("when", [not_in_ci("at the start"), "while generating"])
def test_a_signal_is_heeded_while_s3_hangs(project, server, s3, when):
    server.b.gate_file = str(gate := project.folder / "gate")
    gate.touch()
    project.prompts([*questions(3, "[gated]"), "Last [slow]"]).set(output={"uri": s3.uri})
    s3.relay.hangs = when == "at the start"
    with subprocess.Popen([TRACEMILL, "run", project.path], stderr=subprocess.PIPE, text=True) as process:
        try:
            if when == "while generating":
                wait_for(lambda: len(server.running) == 4)
                s3.relay.hangs = True
                wait_for(lambda: server.ledger)
                time.sleep(0.2)
            else:
                wait_for(lambda: psutil.Process(process.pid).net_connections())
            process.terminate()
            assert process.wait(10) == 1  # boto3 alone would wait for minutes
        finally:
            process.kill()
        assert "Traceback" not in process.stderr.read()
    s3.relay.hangs = False
    gate.unlink()
    project.run()
    assert len(project.rows()) == len(server.ledger) == 4
