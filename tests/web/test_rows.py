"""The pages of versions and rows, held against the published files."""

import random
import re
import shlex
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlencode, urljoin, urlsplit

import pytest
import requests

from tests.support.pages import link_named, links_in, listed, page, refused, text_in, tokens_in
from tests.support.project import TRACEMILL, cli, last_user_turn, not_in_ci, questions, wait_for
from tracemill.dataset.versions.manifest import LISTINGS
from tracemill.recipe.connections import Connections
from tracemill.steps.pipeline import run_recipe
from tracemill.steps.run import current_run
from tracemill.storage import open_storage
from tracemill.web.data_set_pages import DataSetPages
from tracemill.web.rows import search
from tracemill.web.rows.filters import Filter

HOSTILE = '<img src=x onerror="alert(1)"> <|im_end|> Grüße 你好'


@pytest.fixture
def mixed(project, server):
    """Every kind of row, in several shards."""
    server.b.respond = lambda text: "<think>Hm</think>The answer is 7." if "Sum " in text else None
    project.prompts([*questions(70), *questions(25, "[unclosed]"), *questions(3, "[long]"), 5, HOSTILE])
    project.prompts([{"question": f"Sum {n}", "answer": 7 + n % 3} for n in range(12)], "sums.jsonl")
    sums = {"path": "sums.jsonl", "reference_column": "answer", "grade": "exact", "keep_replies": "correct"}
    gates = {"max_quarantined": 0.5}
    project.set(
        sources=[{"path": "set.jsonl"}, sums], output={"shard_mb": 0.02, "validation_share": 0.2}, validate=gates
    )
    return project


@pytest.mark.parametrize("place", ["folder", not_in_ci("s3"), "no listings"])
def test_any_filter_gives_exactly_the_rows_of_the_files(mixed, request, place, monkeypatch):
    if place == "s3":
        mixed.set(output={"uri": request.getfixturevalue("s3").uri})
    version, storage, draw = mixed.run().version, mixed.storage, random.Random(place)
    if place == "no listings":
        storage.delete(storage.list(LISTINGS))
    monkeypatch.setattr("tracemill.dataset.versions.listing._BATCH_ROWS", 7)
    folders = {
        "data/train": "passed",
        "data/validation": "passed",
        "quarantine/": "quarantined",
        "low-score/": "low_score",
    }
    rows = [row | {"kind": kind, "folder": folder} for folder, kind in folders.items() for row in mixed.rows(folder)]
    assert len(listed(storage, version=version)) == len(rows) + 1 == 112
    assert len(listed(storage, version=version, reason="reasoning_unclosed")) == 25

    tests = {
        "kind": (["passed", "quarantined", "low_score"], lambda row, value: row["kind"] == value),
        "split": (["train", "validation"], lambda row, value: row["folder"] == f"data/{value}"),
        "least_tokens": ([0, 30, 100], lambda row, value: row["output_tokens"] >= value),
        "most_tokens": ([0, 20, 100], lambda row, value: row["output_tokens"] <= value),
        "least_score": ([0, 0.5], lambda row, value: row["score"] is not None and row["score"] >= value),
        "most_score": ([0, 1], lambda row, value: row["score"] is not None and row["score"] <= value),
        "text": (
            ["QUESTION 1", "GRÜ", "[long]", ".*", rows[3]["id"], rows[4]["conversation_id"], rows[5]["source_id"]],
            lambda row, value: (
                all(word in last_user_turn(row).lower() for word in value.lower().split())
                or value in (row["id"], row["conversation_id"], row["source_id"])
            ),
        ),
    }
    sizes = set()
    for _ in range(30):
        wanted = {name: draw.choice(tests[name][0]) for name in draw.sample(sorted(tests), draw.randint(1, 2))}
        right = [row["id"] for row in rows if all(tests[name][1](row, value) for name, value in wanted.items())]
        found = [link["row"] for link in listed(storage, version=version, **wanted) if "rejected" not in link["part"]]
        assert sorted(found) == sorted(right), wanted
        sizes.add(len(right))
    assert len(sizes) > 8
    by_id = {row["id"]: row for row in rows}
    for column, name in (("output_tokens", "tokens"), ("score", "score")):
        rising = sorted(row[column] for row in rows if row[column] is not None)
        for order, right in ((f"least_{name}", rising), (f"most_{name}", rising[::-1])):
            found = [by_id.get(link["row"], {}).get(column) for link in listed(storage, version=version, order=order)]
            assert found == right + [None] * (112 - len(right))
    assert len(listed(storage, version=version, source="sums")) == 12
    assert not listed(storage, version=version, text="never stop")
    assert len(listed(storage, version=version, text="never stop", replies="true")) == 25


def test_each_rows_link_shows_its_ids_with_their_mask(mixed):
    version, storage = mixed.run().version, mixed.storage
    chat, rows = (
        current_run(storage, Connections()).chat,
        {row["id"]: row for row in mixed.rows() + mixed.rows("quarantine/")},
    )
    for link in listed(storage, version=version, source="set")[:-1]:
        row, runs = rows[link["row"]], tokens_in(html := page(storage, **link))
        for mask in (0, 1):
            ids = [id_ for id_, own in zip(row["input_ids"], row["loss_mask"], strict=True) if own == mask]
            assert "".join(text for kind, text in runs if ("supervised" in kind) == mask) == chat.decode(ids)
        # The hostile prompt's control string is text, like the rest of it.
        assert sum(text.count("<|im_end|>") for kind, text in runs if kind == "control") == 1 and "<img" not in html
        assert ("stopped inside its thought" in html) == bool(row.get("reasons"))

    (rejected,) = listed(storage, version=version, kind="rejected")
    shown = text_in(page(storage, **rejected))
    assert "set.jsonl, line 99" in shown and "it is 5, not an object" in shown
    (low, *_) = listed(storage, version=version, kind="low_score")
    assert "leaves it out for its score" in text_in(page(storage, **low | {"part": ""}))


def test_a_run_under_way_shows_its_replies_and_their_links_outlast_it(project, server):
    server.b.gate_file = str(project.folder / "gate")
    (project.folder / "gate").touch()
    odd = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ahoy"}]
    odd.append({"role": "user", "content": "[unclosed]"})
    project.prompts([*questions(60), {"id": "odd", "messages": odd}, None, "[gated]"])
    project.set(sources=[{"path": "set.jsonl", "turns": "last"}])
    with ThreadPoolExecutor() as pool:
        running = pool.submit(project.run)
        try:
            wait_for(lambda: len(server.ledger) == 61)
            storage, run = project.storage, current_run(project.storage, None).id
            wait_for(lambda: len(listed(storage, run=run)) == 62)
            (link,) = listed(storage, run=run, reason="reasoning_unclosed")
            assert link["part"].endswith(".seg") and len(listed(storage, run=run, kind="rejected")) == 1
            for wanted in (
                {"text": "odd"},
                {"text": "never stop", "replies": "true"},
                {"text": "ahoy", "replies": "true"},
            ):
                assert [each["row"] for each in listed(storage, run=run, **wanted)] == [link["row"]]
        finally:
            (project.folder / "gate").unlink()
        running.result()
    assert not storage.exists(link["part"]) and "never stop" in text_in(page(storage, **link))


def test_a_run_under_way_lists_the_samples_and_turns_that_its_version_will_have(project, server):
    server.b.gate_file = str(project.folder / "gate")
    (project.folder / "gate").touch()
    chat = [{"role": role, "content": "Go on"} for role in ("user", "assistant", "user")]
    project.prompts([{"id": "chat", "messages": chat}, "[gated]"]).set(sampling={"samples": 3})
    with ThreadPoolExecutor() as pool:
        running = pool.submit(project.run)
        try:
            wait_for(lambda: len(server.ledger) == 6)
            storage, run = project.storage, current_run(project.storage, None).id
            wait_for(lambda: len(listed(storage, run=run)) == 6)
            shown = page(storage, view="rows", run=run)
        finally:
            (project.folder / "gate").unlink()
        running.result()
    numbers = re.findall(r'data-name="sample">(\d)</td>\s*<td[^>]*data-name="turn">(\d)', shown)
    published = [(row["sample"], row["turn"]) for row in project.rows() if row["source_id"] == "chat"]
    assert [(int(sample), int(turn)) for sample, turn in numbers] == sorted(published)


def test_a_trials_rows_can_be_browsed(project):
    run_recipe(project.recipe, trial=3)
    (run,) = links_in(page(project.storage), "run")
    assert len(listed(project.storage, **links_in(page(project.storage, **run), "rows")[0])) == 3


def test_a_search_that_outlasts_a_request_goes_on_in_the_next(mixed, monkeypatch):
    version = mixed.run().version
    matches = Filter.matches
    read = []

    def slowly(wanted, table):
        read.append(table)
        time.sleep(0.2)
        return matches(wanted, table)

    monkeypatch.setattr(search, "_SECONDS", 0.05)
    monkeypatch.setattr(Filter, "matches", slowly)
    assert "the search goes on" in page(mixed.storage, view="rows", version=version, text="question")
    assert len(listed(mixed.storage, version=version, text="question")) == 98
    assert len(read) == 2 * len([file for file in mixed.manifest.files if file.rows])  # for an id, and for the word


def test_the_versions_their_changes_and_the_pull_command(project, tmp_path):
    rows = [{"id": text, "prompt": text} for text in questions(8)]
    first = project.prompts(rows[:5]).run().version
    second = project.prompts(rows[1:]).set(sampling={"max_new_tokens": 99}).run().version
    html = DataSetPages(project.storage, pinned=[first]).respond({}).html
    assert re.search(rf"{second} latest \S+/qwen3-\w+ 7 .*{first} pinned \S+/qwen3-\w+ 5 .*Over time", text_in(html))
    command = shlex.split(text_in(html).split("UTC ")[1].split(" Copy")[0])
    assert "7 rows are in" in cli(*command[1:], cwd=tmp_path)

    html = page(project.storage, **links_in(html, "diff")[0])
    assert "3 rows added, 1 removed, 0 changed, 4 the same" in html and "sampling.max_new_tokens" in html
    (removed,) = listed(project.storage, **link_named(html, "Show 1 removed row"))
    assert "Question 0" in text_in(page(project.storage, **removed))


def test_a_version_of_the_first_release_opens_with_its_text(tmp_path):
    storage = open_storage(
        str(shutil.copytree(Path(__file__).parents[1] / "data/format-1/out/sample", tmp_path / "set"))
    )
    before, links = storage.list(""), listed(storage, **links_in(page(storage), "rows")[0])
    assert len([link for link in links if "rejected" not in link["part"]]) == 5
    assert "This is the row's text" in (shown := text_in(page(storage, **links[0]))) and "The answer is" in shown
    assert storage.list("") == before


def test_a_run_of_the_first_release_shows_the_samples_that_it_stored(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "data/format-1/out/sample", tmp_path / "set")
    html = page(open_storage(str(folder)), view="run", run="20261225T171410-0bccf9b3")
    assert {("text", "user\nOne"), ("control supervised", "<think>")} <= set(tokens_in(html))


def test_a_sample_in_the_report_looks_as_on_the_rows_own_page(project):
    version = project.prompts([HOSTILE, "[unclosed]"]).set(validate={"max_quarantined": 0.5}).run().version
    report = project.storage.get(f"versions/{version}/report.html").decode()
    pages = [page(project.storage, **link) for link in listed(project.storage, version=version)]
    assert len(pages) == 2 and tokens_in(report) == tokens_in(pages[0]) + tokens_in(pages[1])
    for html in (report, pages[1]):
        assert "reasoning_unclosed: The model stopped inside its thought" in text_in(html)
    assert "<img" not in report and "href=" not in report


def test_a_wrong_address_is_explained_and_reads_nothing_else(project):
    version = project.run().version
    rows = {"view": "rows", "version": version}
    for query, status, message in [
        ({"view": "rows", "version": f"../../set/versions/{version}"}, 404, "There is no version"),
        ({"view": "run", "run": "../runs"}, 404, "There is no run"),
        ({"view": "rows", "trial": project.manifest.run}, 404, "has no rows"),
        (rows | {"page": "0"}, 404, "numbered from 1"),
        (rows | {"least_tokens": "<b>"}, 400, 'takes a number, such as 1500 or 0.5, and this address gives it "<b>".'),
        (rows | {"most_score": "nan"}, 400, "most_score takes a number"),
        (rows | {"kind": "good"}, 400, "kind takes one of passed, quarantined,"),
        (rows | {"text": "a" * 1001}, 400, "takes at most 1,000 characters"),
        ({"view": "row", "version": version, "row": "<b>", "part": "../latest.json"}, 404, "There is no row '<b>'"),
    ]:
        html = refused(project.storage, status, **query)
        assert message in text_in(html) and "<b>" not in html and "$." not in text_in(html)
        assert len(listed(project.storage, **links_in(html, "rows")[0])) == 5  # the way that it offers
    assert "There is no page" in refused(project.storage, 404, view="other")


def test_one_command_serves_it_on_loopback_to_whoever_has_the_address_that_it_prints(project):
    assert "There is no data set at" in cli("browse", project.recipe.uri, status=2)
    version = project.run().version
    command = [TRACEMILL, "browse", project.recipe.uri, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as served:
        try:
            url = served.stdout.readline().split()[-1]
            site, token = urljoin(url, "/"), urlsplit(url).path.strip("/")
            assert site.startswith("http://127.0.0.1:")
            for wrong in (site, f"{site}{token[:-1]}/", f"{site}é/", f"{site}x/{token}/"):
                answer = requests.get(wrong, {"view": "rows", "version": version}, timeout=30)
                assert answer.status_code == 403 and "Question" not in answer.text and token not in answer.text
            assert requests.get(url, headers={"Host": "example.org"}, timeout=30).status_code == 403

            answer = requests.get(url, timeout=30)
            assert version in answer.text and answer.headers["Referrer-Policy"] == "no-referrer"
            for view in ("rows", "row"):
                answer = requests.get(urljoin(answer.url, f"?{urlencode(links_in(answer.text, view)[0])}"), timeout=30)
                assert "Question" in text_in(answer.text)
            longest_search = {"view": "rows", "version": version, "text": "好" * 1000}
            assert "No row matches" in requests.get(url, longest_search, timeout=30).text
            assert requests.get(url, {"search": "long" * 5000}, timeout=30).status_code == 400
        finally:
            served.send_signal(signal.SIGINT)
        assert token not in served.stdout.read()
    assert served.returncode == 0
