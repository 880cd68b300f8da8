"""Replies arrive in pieces: an interruption costs little of one, a loop is cut early, and a run ends on time."""

import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from tests.support.project import TRACEMILL, Project, cli, last_user_turn, not_in_ci, questions, wait_for
from tracemill.dataset import journal
from tracemill.dataset.journal import unfinished
from tracemill.dataset.runs.closing import BudgetWatch, close_run
from tracemill.dataset.runs.progress import all_progress
from tracemill.dataset.runs.results import OutputCounts, Plan
from tracemill.dataset.sessions import run_sessions
from tracemill.dataset.versions.reader import open_version
from tracemill.errors import FatalError, TracemillError, UsageError
from tracemill.steps.pipeline import run_recipe
from tracemill.steps.run import current_run
from tracemill.steps.validate.bias import length_bias
from tracemill.storage import LocalStorage
from tracemill.web import render_report

KINDS = {
    "cumulative": {},
    "incremental": {"incremental": True},
    "vllm": {"flavor": "vllm"},
    "router": {"flavor": "router"},
}


def lengthy(text):
    """A reply of about N tokens to a prompt that says `length N`; never the same twice, and never a loop."""
    if "length " not in text:
        return None
    letters = random.choices("abcdefghijklmnopqrstuvwxyz ", k=int(text.split("length ")[1].split()[0]))
    return f"<think>\n{''.join(letters)}\n</think>\n\nDone."


def long_prompts(count, length, start=0):
    return questions(count, f"length {length} please", start)


@pytest.fixture
def slow(project_for):
    """Its replies come at 400 tokens a second, and so in pieces of 200."""

    def make(**behaviour):
        project, server = project_for("qwen3", **{"respond": lengthy, "seconds_per_token": 0.0025, **behaviour})
        return project.set(server={"hang_timeout": 2}), server

    return make


def wasted(server):
    return server.generated - sum(len(reply["output"]) for reply in server.replies)


def stored_tokens(project):
    return sum(unfinished.tidy(project.storage, lambda key: (), set()).values())


@contextmanager
def running(project):
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit(project.run)


def end_early(project, server, tokens):
    with running(project) as run:
        wait_for(lambda: server.generated >= tokens)
        close_run(current_run(project.storage, None).folder, "the test says so")
    return run


@pytest.mark.parametrize("kind", KINDS)
def test_after_a_crash_replies_go_on_from_their_ids(slow, kind):
    project, server = slow(**KINDS[kind])
    with running(project.prompts(long_prompts(4, 1500))) as run:
        wait_for(lambda: server.generated > 4 * 900)
        server.stop()
        server.start()
    run.result()
    project.assert_matches(server.replies, 4)
    manifest = project.manifest
    assert wasted(server) <= 4 * 350
    assert len(manifest.servers) == 2 or kind in ("vllm", "router")  # they may not show a quick restart
    assert manifest.replay.status == ("not checked" if kind == "vllm" else "agrees")
    assert abs(manifest.spending.published + manifest.spending.lost - server.generated) <= 4 * 200


@pytest.mark.slow
@pytest.mark.parametrize("end", ["kill", "terminate"])
def test_a_later_run_goes_on_from_what_a_killed_one_stored_and_proves_it(slow, serve, end):
    project, server = slow()
    with subprocess.Popen([TRACEMILL, "run", project.prompts(long_prompts(3, 3500)).path]) as process:
        wait_for(lambda: server.generated > 3 * 2000)
        assert wait_for(lambda: all_progress(current_run(project.storage, None).folder)[0].tokens)
        getattr(process, end)()
    wait_for(lambda: not server.running)
    other = serve(respond=lengthy)
    project.attach(other).run()
    project.assert_matches(other.replies, 3)
    again = server.generated + other.generated - sum(len(reply["output"]) for reply in other.replies)
    assert again <= 3 * (200 + (4 * 400 if end == "kill" else 100)) and all(
        len(r["prompt"]) > 200 for r in other.requests
    )
    assert (project.manifest.replay.status, project.manifest.replay.rows) == ("agrees", 3)
    assert not project.storage.list("work/unfinished")


@pytest.mark.parametrize("seed", [0, *map(not_in_ci, range(1, 4))])
def test_random_interruptions_never_change_or_mix_a_reply(slow, seed):
    chance = random.Random(seed)
    project, server = slow(seconds_per_token=0.001, fault_rate=0.1, **list(KINDS.values())[seed])
    server.b.fault_rate *= server.b.flavor != "vllm"  # it has no way to tell of a NaN
    project.set(server={"hang_timeout": 1}, generate={"chunk_size": 4})
    project.prompts([f"Question {n} length {chance.randint(20, 1500)} please" for n in range(10)])
    while True:
        with running(project.set(budget={"tokens": chance.randint(1500, 4000)})) as run:
            until = server.generated + chance.randint(200, 2000)
            wait_for(lambda until=until: run.done() or server.generated >= until)
            server.stop()
            server.start()
        if not run.exception() and not project.manifest.partial:
            break
        assert run.exception() is None or "No prompt was finished" in str(run.exception())
        if pieces := list(project.storage.list("work/unfinished")):
            project.storage.delete(pieces * (chance.random() < 0.2))
    project.assert_matches(server.replies, 10)


def test_pieces_of_rival_attempts_branch_and_never_mix():
    def reply(stored=(), prompt=(1, 2)):
        return unfinished.UnfinishedReply("conversation", "key", "", np.array(prompt, np.int32), stored)

    def grown(by, *parts):
        return [piece for part in parts for piece in (by.add("session", np.array(part, np.int32)), by.unsaved())[1]]

    common = grown(reply(), [5, 6])
    short, long = grown(reply(common), [7], [8]), grown(reply(common), [9], [10], [11])
    assert reply([*short, *common, *long]).ids.tolist() == [5, 6, 9, 10, 11]
    assert reply([*common, *short, *long[1:]]).ids.tolist() == [5, 6, 7, 8]
    assert reply(common, prompt=(1, 3)).tokens == 0
    corrupt = reply([*common, *long])
    corrupt.void = True
    assert reply([*common, *short, *long, *corrupt.unsaved()]).tokens == 0


def test_ids_that_ended_in_nan_are_never_continued(slow):
    project, server = slow(nan_at=1700)
    project.prompts(long_prompts(1, 3000))
    with pytest.raises(FatalError, match="No prompt was finished"):
        project.set(budget={"tokens": 1750}).run()
    server.b.seconds_per_token = 0
    project.set(budget=None).run()
    project.assert_matches(server.replies, 1)
    # The corrupt reply had 1,200 ids in storage, and the one that replaced it far fewer.
    assert len(server.requests[-1]["prompt"]) < 800


@pytest.mark.slow
def test_ids_of_a_discarded_session_are_neither_continued_nor_kept(slow):
    project, server = slow()
    end_early(project.prompts(long_prompts(2, 3000)), server, 1000)
    (bad,) = run_sessions(current_run(project.storage, None).folder)
    server.b.seconds_per_token = 0
    project.run()
    assert journal.retire(project.storage, bad.id) == 2
    server.b.seconds_per_token = 0.0025
    end_early(project, server, server.generated + 1000)
    (worse,) = run_sessions(current_run(project.storage, None).folder)
    assert stored_tokens(project) and journal.retire(project.storage, worse.id) == 0
    server.b.seconds_per_token = 0
    project.run()
    assert [len(request["prompt"]) < 100 for request in server.requests[-4:]] == [True] * 4
    assert project.manifest.spending.discarded == sum(len(reply["output"]) for reply in server.replies[:2])


@pytest.mark.parametrize(
    ("flavor", "penalty", "continued"),
    [
        ("sglang", "repetition_penalty", False),
        ("vllm", "presence_penalty", False),
        ("vllm", "repetition_penalty", True),
    ],
)
def test_a_reply_starts_again_if_its_penalties_would(slow, flavor, penalty, continued):
    project, server = slow(flavor=flavor)
    with running(project.prompts(long_prompts(1, 1000)).set(sampling={penalty: 1.1})) as run:
        wait_for(lambda: server.generated > 500)
        server.stop()
        server.start()
    run.result()
    project.assert_matches(server.replies, 1)
    assert (len(server.requests[-1]["prompt"]) > 400) == continued == (project.manifest.spending.lost < 400)


def test_storage_is_written_by_the_clock_and_not_by_the_reply(slow, monkeypatch):
    project, _ = slow()
    put, keys = LocalStorage.put, []
    monkeypatch.setattr(LocalStorage, "put", lambda self, key, data: (keys.append(key), put(self, key, data))[1])
    began = time.monotonic()
    project.prompts(long_prompts(40, 1500)).run()
    assert 0 < sum("unfinished" in key for key in keys) <= (time.monotonic() - began) / 3 + 1


@pytest.mark.slow
def test_behind_a_router_traffic_grows_with_the_length_and_not_its_square(slow):
    project, server = slow(flavor="router", context=20_000, seconds_per_token=0.0005)
    project.prompts(long_prompts(4, 12_000)).set(server={"hang_timeout": 300}, validate={"replay": {"rows": 0}}).run()
    project.assert_matches(server.replies, 4)
    assert wasted(server) == 0 and server.bytes_sent / server.generated < 300  # one stream would take 25,000


def test_a_routers_timeout_costs_no_reply_and_is_named(slow, caplog):
    project, server = slow(flavor="router", timeout=0.8, seconds_per_token=0.01)
    project.prompts(long_prompts(3, 400)).set(server={"hang_timeout": 300}).run()
    project.assert_matches(server.replies, 3)
    assert server.timeouts and wasted(server) < 30 and "ends every request after about 1 s" in caplog.text


def test_penalties_behind_a_routers_timeout_are_refused_with_the_cause(slow):
    project, _ = slow(flavor="router", timeout=0.8, seconds_per_token=0.005)
    with pytest.raises(FatalError, match="Raise the router's --request-timeout-secs"):
        project.prompts(long_prompts(3, 400)).set(server={"hang_timeout": 300}, sampling={"presence_penalty": 1}).run()


def test_silence_shows_a_hang_behind_a_router_that_looks_healthy(slow, caplog):
    project, server = slow(flavor="router", healthy_while_hung=True)
    with running(project.prompts(long_prompts(2, 1000))) as run:
        wait_for(lambda: server.generated > 500)
        server.b.hung = True
        try:
            wait_for(lambda: "it makes no progress for 2 s" in caplog.text, 10)
        finally:
            server.b.hung = False
    run.result()
    project.assert_matches(server.replies, 2)


def test_a_stop_token_at_the_very_cap_ends_the_reply(project, server):
    server.b.respond = lambda text: "<think>Hm</think>Yes" if "Question" in text else None
    length = len(server.tokenizer.encode("<think>Hm</think>Yes")) + 1
    project.set(sampling={"max_new_tokens": length}, validate={"max_truncated": 1}).run()
    assert [row["finish_reason"] for row in project.rows()] == ["stop"] * 5


def looping(text):
    if "Loop" not in text:
        return None
    letters = "".join(random.choices("0123456789@#$%^&", k=340))
    return f"<think>{letters[:300]}{letters[300:] * 95}\n</think>\n\nOut at last."


@pytest.mark.parametrize("kind", KINDS)
def test_a_loop_is_cut_early_and_goes_on_once_it_is_to_be_kept(project_for, kind):
    project, server = project_for("qwen3", respond=looping, seconds_per_token=0.0003, context=8192, **KINDS[kind])
    project.prompts([*questions(4), "Loop"]).run()
    (cut,) = project.rows("quarantine/")
    assert cut["reasons"] == ["repetition"] and 1500 <= cut["output_tokens"] <= 2560
    assert server.generated < 2560 + 4 * 60 and not server.running
    assert project.manifest.spending.quarantined == {"repetition": cut["output_tokens"]}
    assert project.run().kind == "unchanged"
    project.set(validate={"checks": {"repetition": "keep"}}).run()
    project.assert_matches(server.replies, 5)
    (whole,) = [row for row in project.rows() if last_user_turn(row) == "Loop"]
    assert whole["input_ids"][: len(cut["input_ids"])] == cut["input_ids"]


def test_an_early_end_keeps_what_is_in_flight_and_says_how_the_version_leans(slow):
    project, server = slow()
    end_early(project.prompts([*questions(6), *long_prompts(2, 3900, 6)]), server, 1500).result()
    manifest, run = project.manifest, current_run(project.storage, None)
    assert (manifest.counts.published, manifest.counts.pending, server.running) == (6, 2, {})
    assert manifest.spending.unfinished == stored_tokens(project) > 1000 and "long replies" not in manifest.length_bias
    card = project.storage.get(f"versions/{manifest.version}/README.md").decode()
    for text in (cli("show", project.recipe.uri), card, render_report(run.folder, run.settings)):
        assert "leans towards short replies: beside its 6 rows, 2 replies were begun" in text
    server.b.seconds_per_token = 0
    project.run()
    project.assert_matches(server.replies, 8)
    assert project.manifest.length_bias is None and wasted(server) <= 2 * 250


def test_at_an_early_end_the_tokens_that_were_on_their_way_count_as_lost(slow):
    project, server = slow()
    project.prompts([*questions(2), *long_prompts(16, 3900, 2)])
    end_early(project, server, 16 * 350).result()  # three quarters of the way to each reply's next piece
    spending = project.manifest.spending
    never_arrived = server.generated - spending.published - spending.unfinished
    assert 0 < never_arrived / 3 <= spending.lost <= 16 * 250


def test_a_trial_has_not_paid_for_the_other_rows_of_a_full_run(project, server):
    project.prompts(questions(30)).run()
    outcome = run_recipe(project.recipe, trial=3)
    spending = open_version(f"{project.recipe.uri}/{outcome.folder}").manifest.spending
    assert len(server.ledger) == 30 and spending.total == spending.published + spending.preflight
    assert "published" not in str(spending)


@pytest.mark.parametrize(
    ("pending", "begun", "said"),
    [
        (1, 1, "It leans towards short replies: beside its 6 rows, 1 reply was begun"),
        (50, 0, "It leans towards long replies"),
        (50, 8, "Its replies' lengths are no fair sample, and may be off either way"),
        (500, 8, "It leans towards short replies"),
    ],
)
def test_a_partial_version_leans_one_way_at_most(pending, begun, said):
    plan = Plan(sources={}, selection=[], chunks=[], journals=[], long_first=100)
    notice = length_bias(plan, OutputCounts(published=6, pending=pending), begun)
    assert notice.startswith(said) and notice.count("leans") <= 1


def test_every_token_is_accounted_for(project, server):
    twins = [{"messages": [{"role": "user", "content": "Hi"}, {"role": "user", "content": more}]} for more in "ab"]
    for twin in twins:
        twin["messages"].insert(1, {"role": "assistant", "content": "?"})
    project.prompts([*questions(6), "[unclosed]", "[long]", *twins]).set(validate={"resamples": 1})
    project.set(sampling={"max_new_tokens": 100}).run()
    project.set(sampling={"max_new_tokens": 2000}).run()
    spending, run = project.manifest.spending, current_run(project.storage, None)
    assert spending.total - spending.preflight == server.generated and spending.replay > 0
    assert set(spending.quarantined) == {"reasoning_unclosed"} and min(spending.unused, spending.preflight) > 0
    assert f"Tokens paid for: {spending.total:,} (" in cli("show", project.recipe.uri)
    assert "Quarantined as reasoning_unclosed" in render_report(run.folder, run.settings)


@pytest.mark.parametrize(("typed", "meant"), [("18:30", "18:30"), ("6:00", "06:00"), ('"06:00"', "06:00")])
def test_a_time_of_day_is_read_as_typed(project, typed, meant):
    project.path.write_text(f"{project.path.read_text()}budget:\n  until: {typed}\n")
    assert project.recipe.budget.until == meant


@pytest.mark.parametrize("until", ["24:00", "6pm", 6])
def test_what_is_no_time_of_day_is_refused(project, until):
    with pytest.raises(UsageError, match="is not a time of day"):
        project.set(budget={"until": until}).run()


@pytest.mark.parametrize(("hours_ago", "spent"), [(0, False), (2, True), (22, True)])
def test_a_budget_ends_the_first_time_that_its_hour_comes(project, hours_ago, spent):
    now = datetime.now(UTC)
    run = project.set(budget={"until": f"{now - timedelta(hours=1):%H:%M}"}).planned()
    assert bool(BudgetWatch(run.folder, run.recipe.budget, now - timedelta(hours=hours_ago)).spent()) == spent


def test_the_last_replies_move_from_a_slow_server_to_an_idle_fast_one(tmp_path, model, serve):
    fast, crawling = (serve(respond=lengthy, seconds_per_token=each, slots=4) for each in (0.001, 0.02))
    project = Project(tmp_path, model("qwen3")).attach(fast, crawling).prompts(long_prompts(8, 1500))
    project.set(server={"hang_timeout": 2}).run()
    project.assert_matches(fast.replies, 8)
    assert crawling.requests and not crawling.running and fast.generated + crawling.generated < 8 * 1550


def test_a_run_goes_on_past_a_failed_chunk_and_reports_each(project, server):
    server.b.gate_file = str(project.path)
    project.prompts([*questions(10), *questions(2, "[denied]", 50)]).set(generate={"chunk_size": 1})
    with pytest.raises(TracemillError, match=r"2 of 12 chunks failed.*\nChunks \d+, \d+: .* answered HTTP 401"):
        project.run()
    assert len(server.ledger) == 10


def test_chunks_grow_with_the_server(project, server):
    server.b.slots = 1000
    assert [chunk.size for chunk in project.prompts(questions(2500)).planned().folder.plan().chunks] == [2000, 500]
