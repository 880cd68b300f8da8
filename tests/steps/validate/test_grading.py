"""Scores, the filters that go by them, and the user's own functions."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.project import cli
from tracemill.errors import FatalError, UsageError
from tracemill.quality import grading

SUMS = {"path": "set.jsonl", "reference_column": "answer", "grade": "exact"}


def sums(count, start=0):
    return [{"question": f"Double {n}", "answer": 2 * n, "level": n % 3} for n in range(start, start + count)]


def answering(right):
    """`right` is given the prompt's number, and how often that has been asked before."""
    asked = Counter()

    def respond(text):
        if not (found := re.search(r"Double (\d+)", text)):
            return None
        asked[n := int(found[1])] += 1
        return f"<think>Hm</think>The answer is ${2 * n + (not right(n, asked[n] - 1))}$."

    return respond


@pytest.mark.parametrize("grade", ["exact", "math"])
def test_scores_are_published_and_drop_nothing(project, server, grade):
    server.b.respond = answering(lambda n, _: n < 3)
    project.prompts([*sums(10), {"question": "No reference"}]).set(sources=[SUMS | {"grade": grade}])
    said, rows = cli("run", project.path), sorted(project.rows(), key=lambda row: int(row["source_id"]))
    assert [row["score"] for row in rows] == [1, 1, 1, *[0] * 7, None] and "1 prompt has nothing in answer" in said
    version = Path(project.recipe.uri, "versions", project.manifest.version)
    for text in (said, (version / "README.md").read_text(), (version / "report.html").read_text()):
        assert "30.0%" in text


@pytest.mark.parametrize("grade", ["choice", "math"])
def test_a_reply_that_gives_the_value_of_an_option_is_scored_by_the_options_in_its_prompt(project, server, grade):
    server.b.respond = answering(lambda *_: True)
    options = [["1", "0", "2"], ["2", "3", "4"], ["3", "5", "6"], ["6", "6.0", "7"]]
    rows = [{"question": f"Double {n}", "choices": choices, "answer": "B"} for n, choices in enumerate(options)]
    project.prompts(rows).set(sources=[SUMS | {"grade": grade}])
    cli("run", project.path)
    assert {row["source_id"]: row["score"] for row in project.rows()} == {"1": 1, "2": 0, "3": None, "4": None}


def test_a_filter_that_passes_few_trips_nothing_and_changes_without_a_server(project, server):
    server.b.respond = answering(lambda n, _: n % 10 < 3)
    project.prompts(sums(200)).set(sources=[SUMS | {"keep_replies": "correct"}]).run()
    counts, spending = project.manifest.counts, project.manifest.spending
    assert (counts.published, counts.low_score, counts.quarantined) == (60, 140, 0)
    assert spending.low_score == sum(row["output_tokens"] for row in project.rows("low-score/"))
    assert "left out for its score, score 0" in cli("show", project.recipe.uri, "--reason", "low_score")
    server.stop()
    project.set(sources=[SUMS]).run()
    assert len(project.rows()) == 200
    project.set(sources=[SUMS | {"reference_column": "level"}]).run()
    assert project.manifest.statistics.scores.total == sum(2 * n + (n % 10 >= 3) == n % 3 for n in range(200))


def test_stored_replies_are_graded_again_after_any_change_to_the_graders(project, server, tmp_path, monkeypatch):
    earlier = shutil.copytree(Path(grading.__file__).parent, tmp_path / "earlier")
    (earlier / "texts.py").write_text("def exact(content, reference): return content == reference")
    server.b.respond = answering(lambda *_: True)
    with monkeypatch.context() as patch:
        patch.setattr(grading, "resources", SimpleNamespace(files=lambda _: earlier))
        patch.setitem(grading._TEXT_GRADERS, "exact", lambda content, reference: int(content == reference))
        project.prompts(sums(3)).set(sources=[SUMS]).run()
    assert [row["score"] for row in project.rows()] == [0, 0, 0]
    server.stop()
    project.run()
    assert [row["score"] for row in project.rows()] == [1, 1, 1]


def test_lost_reasoning_still_trips_the_breaker_beside_a_filter(project, server):
    server.b.always = "empty"
    with pytest.raises(FatalError, match=r"circuit breaker.*reasoning_empty"):
        project.prompts(sums(200)).set(sources=[SUMS | {"keep_replies": "correct"}]).run()


def test_the_best_of_several_samples(project, server):
    server.b.respond = answering(lambda n, before: before >= n)
    project.prompts(sums(5)).set(sources=[SUMS | {"sampling": {"samples": 4}, "keep_replies": {"best": 2}}]).run()
    scores = {n: sorted(row["score"] for row in project.rows() if row["source_id"] == str(n + 1)) for n in range(5)}
    assert scores == {0: [1, 1], 1: [1, 1], 2: [1, 1], 3: [0, 1], 4: [0, 0]}


def test_resampling_until_one_is_right_pays_for_nothing_twice_and_keeps_the_accuracy_honest(project, server):
    server.b.respond = answering(lambda n, before: before >= n)
    project.prompts(sums(5)).run()
    project.set(sources=[SUMS | {"keep_replies": {"min_score": 1, "resamples": 3}}]).run()
    assert len(server.requests) == 1 + 2 + 3 + 4 + 4 and [row["score"] for row in project.rows()] == [1] * 4
    assert (project.manifest.statistics.scores.mean, project.manifest.counts.low_score) == (0.2, 1)
    server.stop()
    assert project.run().kind == "unchanged"


@pytest.mark.slow
def test_a_night_on_a_broken_server_is_held_back_though_it_hardly_moves_the_whole(project, server):
    server.b.respond = answering(lambda n, _: n % 10 and n < 430)
    project.prompts(sums(400)).set(sources=[SUMS]).run()
    project.prompts(sums(430)).run()
    with pytest.raises(FatalError, match=r"source set fell from 90.0% .* to 0.0% in its 30 new replies") as failure:
        project.prompts(sums(460)).run()
    cli("discard", re.search(r"sessions (\w+)", str(failure.value))[1], "--recipe", project.path)
    server.b.respond = answering(lambda *_: True)
    assert project.run().kind == "published"


CASES = Path(__file__).parents[2] / "data/cases"


def test_the_cases_that_were_once_scored_wrongly_are_scored_rightly(project, server):
    by_grader = {}
    for grade in ("math", "choice", "exact"):
        lines = [line for path in sorted(CASES.glob(f"{grade}-*.jsonl")) for line in path.read_text().splitlines()]
        by_grader[grade] = [json.loads(line) for line in lines]
    by_grader["verbatim"] = [by_grader["exact"].pop()]  # its answer differs only in case
    cases, sources = [case for some in by_grader.values() for case in some], []
    for grade, some in by_grader.items():
        rows = [{name: case[name] for name in ("id", "question", "answer")} for case in some]
        (project.folder / f"{grade}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        sources.append(SUMS | {"path": f"{grade}.jsonl", "grade": grade})
    replies = {case["question"]: f"<think>Hm</think>{case['reply']}" for case in cases}
    server.b.respond = lambda text: next((reply for asked, reply in replies.items() if asked in text), None)
    project.set(sources=sources).run()
    assert {row["source_id"]: row["score"] for row in project.rows()} == {case["id"]: case["right"] for case in cases}
    assert len(cases) == 27


def test_a_column_of_lists_names_several_answers_and_text_like_a_list_is_one(project, server):
    server.b.respond = answering(lambda *_: True)
    rows = [{"question": "Double 1", "answer": [2, 3]}, {"question": "Double 2", "answer": "[4,5]"}]
    project.prompts(rows).set(sources=[SUMS]).run()
    assert {row["source_id"]: row["score"] for row in project.rows()} == {"1": 1, "2": 0}


def rambling(when):
    """As `answering`, with a reply that marks no answer where `when` says so."""
    clear = answering(lambda n, before: not when(n, before))

    def respond(text):
        reply, n = clear(text), re.search(r"Double (\d+)", text)
        return reply if not reply or f"${2 * int(n[1])}$" in reply else "<think>Hm</think>It lies between 3 and 900."

    return respond


def test_replies_without_a_score_are_counted_apart_and_shown(project, server):
    server.b.respond = rambling(lambda n, _: n < 4)
    said = cli("run", project.prompts(sums(10)).set(sources=[SUMS]).path)
    scores = project.manifest.statistics.scores
    assert (scores.count, scores.unscored, scores.mean) == (6, 4, 1)
    assert "4 of 10 replies have no score" in said and said.count("ends 'It lies between 3 and 900.'") == 3
    assert re.search(r"accuracy +no score\n.* 6 +100.0% +4\n", said)
    version = Path(project.recipe.uri, "versions", project.manifest.version)
    assert "| set | 6 | 100.0% | 4 | 0 |" in (version / "README.md").read_text()
    report = (version / "report.html").read_text()
    assert "<td>100.0%<td>4" in report and report.count('data-tags="unscored') == 3


def test_a_reply_without_a_score_is_tried_again_unless_its_row_has_no_reference(project, server):
    server.b.respond = rambling(lambda _, before: before == 0)
    keep = {"keep_replies": {"min_score": 1, "resamples": 3}}
    project.prompts([*sums(2), {"question": "Double 7"}]).set(sources=[SUMS | keep]).run()
    assert len(server.requests) == 2 + 2 + 1 and [row["score"] for row in project.rows()] == [1, 1]
    assert (project.manifest.statistics.scores.count, project.manifest.statistics.scores.unscored) == (0, 2)


def test_a_night_whose_replies_mark_no_answer_is_held_back(project, server):
    server.b.respond = rambling(lambda n, _: n % 20 == 0 or n >= 60)
    project.prompts(sums(40)).set(sources=[SUMS]).run()
    project.prompts(sums(60)).run()
    with pytest.raises(FatalError, match=r"without a score in source set rose from 5.0% .* to 100.0% in its 20 new"):
        project.prompts(sums(80)).run()


@pytest.mark.slow
def test_a_few_unreadable_references_are_reported_and_many_stop_the_run_before_any_request(project, server, caplog):
    def with_unreadable(count):
        rows = [row | {"answer": "n/a"} for row in sums(count)] + sums(20 - count, start=count)
        return project.prompts(rows).set(sources=[SUMS | {"grade": "math"}])

    server.b.respond = answering(lambda *_: True)
    with pytest.raises(UsageError, match=r"can't use 6 of the 20 references .*row \d+: 'n/a'.* For text, use exact"):
        with_unreadable(6).run()
    assert not server.requests
    with_unreadable(1).run()
    assert "can't use 1 of the 20 references" in caplog.text
    assert Counter(row["score"] for row in project.rows()) == {1: 19, None: 1}


def test_one_option_number_out_of_range_stops_the_run_since_the_others_may_be_off_by_one(project, server):
    rows = [row | {"answer": min(n, 2)} for n, row in enumerate(sums(30))]
    with pytest.raises(UsageError, match=r"'0' names no option.*choice_from_0"):
        project.prompts(rows).set(sources=[SUMS | {"grade": "choice_from_1"}]).run()


def test_a_large_float_is_stored_with_its_own_digits(project, server):
    project.prompts([{"question": "How many in a mole?", "answer": 6.02e23}]).set(sources=[SUMS]).run()
    assert project.rows()[0]["reference"] == "6.02e23"


GRADER = """
import json, pathlib, signal
KEY = json.loads(pathlib.Path(__file__).with_name("key.json").read_text())
def score(row):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # which only a main thread may do
    print("Grading", row.source_id)
    return {}
"""


def test_the_users_grader_sees_the_row_and_grades_again_when_what_it_reads_changes(project, server):
    seen = (
        "KEY[row.source] + int(row.source_id) * 100 + row.sample * 10 + row.metadata['level'] + int(row.reference) / 10"
    )
    (project.folder / "mine.py").write_text(GRADER.format(seen))
    grade = {"function": "mine.py:score", "depends_on": "key.json"}
    project.prompts(sums(1, start=2)).set(
        sources=[SUMS | {"grade": grade, "keep_columns": "level"}], sampling={"samples": 2}
    )
    for key in (1000, 2000):
        (project.folder / "key.json").write_text(json.dumps({"set": key}))
        project.run()
        assert sorted(row["score"] for row in project.rows()) == [key + 102.4, key + 112.4]
        server.stop()


@pytest.mark.parametrize(
    ("result", "message"),
    [("1 / 0", "raised ZeroDivisionError.*row 1 of set"), ("'yes'", "returned 'yes'"), ("exit()", "called sys.exit")],
)
def test_a_grader_that_fails_is_named_and_loses_no_reply(project, server, result, message):
    (project.folder / "mine.py").write_text(GRADER.format(result))
    (project.folder / "key.json").write_text("{}")
    with pytest.raises(FatalError, match=f"The grader of source set {message}"):
        project.prompts(sums(1)).set(sources=[SUMS | {"grade": "mine.py:score"}]).run()
    server.stop()
    project.set(sources=[SUMS]).run()
    project.assert_matches(server.ledger, 1)


def test_a_checks_verdicts_follow_its_files_its_revision_and_the_rows_columns(project, server, monkeypatch):
    def failing():
        project.run()
        return sorted(project.reasons())

    (project.folder / "wrong.txt").write_text("0")
    (project.folder / "mine.py").write_text(
        "import os, pathlib\ndef wrong(row):\n"
        "    return row.reference in (pathlib.Path(__file__).with_name('wrong.txt').read_text(), os.environ.get('BAD'))"
    )
    check = {"function": "mine.py:wrong", "depends_on": ["wrong.txt"]}
    project.prompts(sums(4)).set(sources=[SUMS], validate={"custom": {"wrong": check}, "max_quarantined": 1})
    assert failing() == ["Double 0"]
    server.stop()
    (project.folder / "wrong.txt").write_text("2")
    assert failing() == ["Double 1"]
    monkeypatch.setenv("BAD", "4")
    assert failing() == ["Double 1"]
    project.set(validate={"custom": {"wrong": {"revision": 1}}})
    assert failing() == ["Double 1", "Double 2"]
    project.prompts([row | {"answer": 9} if row["answer"] == 2 else row for row in sums(4)])
    assert failing() == ["Double 2"]
    (project.folder / "wrong.txt").unlink()
    with pytest.raises(UsageError, match=r"wrong\.depends_on: cannot read .*wrong\.txt"):
        project.run()


def test_only_a_conversations_last_turn_is_graded_even_where_it_is_anothers_first(project, server):
    server.b.respond = lambda text: f"<think>Hm</think>{text.count('Double')}" if "Double" in text else None
    turns = [{"role": role, "content": "Double"} for role in ("user", "assistant", "user")]
    project.prompts([{"messages": turns, "answer": 2}, {"messages": turns[:1], "answer": 1}]).set(sources=[SUMS]).run()
    assert (
        project.manifest.statistics.scores.count == project.manifest.statistics.scores.total == len(server.ledger) == 2
    )


def test_a_list_of_answers_is_graded_as_one_and_published_as_plain_json(project, server):
    server.b.respond = lambda text: "<think>\nHm.\n</think>\n\nThe answer is b." if "Pick" in text else None
    (project.folder / "checks.py").write_text("def padded(row):\n    return row.reference != row.reference.strip()\n")
    project.prompts([{"prompt": "Pick one", "answer": ["a", "b"]}]).set(validate={"custom": {"x": "checks.py:padded"}})
    project.set(sources=[{"path": "set.jsonl", "reference_column": "answer", "grade": "exact"}]).run()
    assert [(row["reference"], row["score"]) for row in project.rows()] == [('["a","b"]', 1)]
