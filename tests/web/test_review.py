"""From a diff, an old link or a list to the rows, and back."""

import html
import json
import re
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from tests.support.pages import link_named, links_in, listed, page, printed, refused, text_in, tokens_in
from tests.support.project import not_in_ci, questions
from tracemill.cli import app
from tracemill.dataset.forgetting import forget
from tracemill.dataset.versions.manifest import LISTINGS
from tracemill.recipe.connections import Connections
from tracemill.storage import open_storage
from tracemill.web.rows import sets

DATA = Path(__file__).parents[1] / "data"


def take_down(project, *ids, source=None):
    list(forget(project.recipe, Connections(), source, ids, apply=True))


@pytest.mark.parametrize("has_listings", [True, not_in_ci(False)])
def test_a_diff_leads_to_exactly_its_rows_and_a_changed_one_has_both_sides(project, monkeypatch, has_listings):
    def rows(numbers, tag):
        return [{"id": n, "prompt": f"Question {n}", "tag": tag if n % 2 else "same"} for n in numbers]

    project.set(sources=[{"path": "set.jsonl", "keep_columns": ["tag"]}], output={"shard_mb": 0.02})
    old = project.prompts(rows(range(30), "before")).run().version
    before = {row["id"]: row for row in project.rows()}
    new = project.prompts(rows(range(4, 95), "<b>after")).run().version
    after = {row["id"]: row for row in project.rows()}
    storage = project.storage
    if not has_listings:
        storage.delete(storage.list(LISTINGS))
        monkeypatch.setattr("tracemill.dataset.versions.listing._BATCH_ROWS", 7)

    diff = page(storage, view="diff", old=old, new="latest")
    expected = {
        "Show 65 added rows": after.keys() - before.keys(),
        "Show 4 removed rows": before.keys() - after.keys(),
        "Show 13 changed rows": {id_ for id_ in before.keys() & after.keys() if before[id_] != after[id_]},
    }
    links = {text: listed(storage, **link_named(diff, text)) for text in expected}
    for text, ids in expected.items():
        assert sorted(link["row"] for link in links[text]) == sorted(ids)
    assert len(listed(storage, old=old, new=new)) == 82
    assert len(listed(storage, old=old, new=new, change="added", text="question 7")) == 15

    for link in links["Show 13 changed rows"]:
        shown, row = page(storage, **link), after[link["row"]]
        marked = re.findall(r'class="differs">\s*<dt>(\w+)<dd>(.*)', shown)
        assert [(name, html.unescape(value)) for name, value in marked] == [
            ("metadata", before[row["id"]]["metadata"]),
            ("metadata", row["metadata"]),
        ]
        assert text_in(shown).count(row["id"]) == 2 and "<b>after" not in shown
    removed = page(storage, **links["Show 4 removed rows"][0])
    assert "Question 0" in text_in(removed) and link_named(removed, "Look for it in the new version")["version"] == new


def test_a_diff_shows_an_edit_in_the_middle_of_a_prompt_and_in_a_graders_code(project):
    def run(word, score):
        (project.folder / "grader.py").write_text(f"def grade(row): return {score}")
        system = f"{'You are careful. ' * 30}Be <i>{word}</i> always.{' Check your work.' * 30}"
        source = {"path": "set.jsonl", "system": {"replace": system}, "grade": "grader.py:grade"}
        return project.set(sources=[source]).run().version

    old, new = run("brief", 1), run("thorough", 0.5)
    diff = page(project.storage, view="diff", old=old, new=new)
    assert "<del>brief</del>" in diff and "<ins>thorough</ins>" in diff and "<i>" not in diff
    said = printed("diff", project.recipe.uri, old, new)
    assert re.search(r"sources.set.system.replace .*Be <i>brief</i>.*Be <i>thorough</i>", said)
    assert "sources.set.grade.code" in said and "sources.set.grade.code" in diff


def test_after_forget_each_old_link_leads_to_the_replacement(project):
    only = project.prompts(["Secret"]).run().version
    old = project.prompts(["Secret", *questions(4)]).run().version
    storage = project.storage
    secret, first, second, *_ = listed(storage, version=old, order="source")
    take_down(project, "1")
    take_down(project, "3")  # so the first replacement is withdrawn too
    heir = project.manifest.version

    said = f"Version {old} was withdrawn by `tracemill forget`. This is its replacement, {heir}"
    for query in (first, {"view": "rows", "version": old}, {"view": "report", "version": old}):
        assert said in page(storage, **query)
    assert "Question 0" in text_in(page(storage, **first))
    assert [link["version"] for link in listed(storage, version=old, text="question")] == [heir] * 3
    for link in (secret, second):
        gone = refused(storage, 410, **link)
        assert said in gone and "taken down" in gone
        assert len(listed(storage, **link_named(gone, "Back to the list"))) == 3
    assert said in page(storage, view="diff", old=old, new="latest")

    without_heir = refused(storage, 410, view="rows", version=only, text="question 2")
    assert len(listed(storage, **link_named(without_heir, "The same in the latest version"))) == 1
    last_run = page(storage, **link_named(page(storage), "The last full run"))
    assert f"Version {old} was withdrawn" in last_run
    assert len(listed(storage, **link_named(last_run, "Browse the rows"))) == 3


def test_an_amended_version_is_counted_as_a_run_without_those_rows_would_be(project, server):
    server.b.respond = lambda text: "<think>Hm</think>The answer is 7." if "Sum " in text else None
    sums = [{"id": f"s{n}", "prompt": f"Sum {n}", "answer": 7 + n % 2} for n in range(6)]
    sums.append({"id": "vague", "prompt": "Sum unknown", "answer": None})
    plain = [*questions(4), "Go on [long]", "Bad [unclosed]", "Hush [empty]"]
    graded = {"path": "sums.jsonl", "reference_column": "answer", "grade": "exact", "keep_replies": "correct"}
    project.prompts(plain).prompts(sums, "sums.jsonl").set(sources=[{"path": "set.jsonl"}, graded])
    project.set(sampling={"samples": 2}, validate={"max_quarantined": 0.5, "checks": {"reasoning_empty": "keep"}}).run()
    assert str(project.manifest.statistics.scores) == "50.0%"

    take_down(project, "s0", "s1", "s3", "vague", "5", "6", "7")
    amended = project.manifest
    assert "Accuracy 66.7% of 6 graded replies" in text_in(page(project.storage))
    project.set(output={"shard_mb": 99}).run()  # or it might publish nothing
    afresh = project.manifest
    assert afresh.version != amended.version and not afresh.amends
    pairs = [(ours.output, theirs.output) for ours, theirs in zip(amended.sources, afresh.sources, strict=True)]
    for ours, theirs in [(amended.statistics, afresh.statistics), *pairs]:
        assert replace(ours, endings={}) == replace(theirs, endings={})


def test_turns_and_samples_are_in_order_and_a_row_leads_to_its_neighbours_and_back(project, monkeypatch):
    turns = [{"role": role, "content": "Go on"} for role in ("assistant", "user")]
    chats = [{"id": f"c-{n}", "messages": [{"role": "user", "content": f"Topic {n}"}, *turns]} for n in range(14)]
    version, storage = project.prompts(chats).set(sampling={"samples": 2}).run().version, project.storage
    rows = {row["id"]: (row["source_id"], row["sample"], row["turn"]) for row in project.rows()}
    links = listed(storage, version=version, kind="passed")
    assert [rows[link["row"]] for link in links] == [
        (f"c-{n}", s, t) for n in range(14) for s in (0, 1) for t in (0, 1)
    ]
    assert "Its id Sample Turn Prompt" in text_in(page(storage, view="rows", version=version))

    shown = page(storage, **links[50])
    assert "Row 51 of 56" in text_in(shown)
    assert (link_named(shown, "Previous"), link_named(shown, "Next")) == (links[49], links[51])
    assert link_named(shown, "Back to the list") == {"view": "rows", "version": version, "kind": "passed", "page": "2"}
    assert links_in(shown, "row")[2:] == links[48:52]
    assert ">Previous<" not in page(storage, **links[0]) and ">Next<" not in page(storage, **links[-1])

    monkeypatch.setattr(sets, "_FEW_ROWS", 0)
    assert [link["row"] for link in listed(storage, version=version)] == list(rows)
    its_turns = listed(storage, **link_named(page(storage, **links[50]), "All its turns and samples"))
    assert [link["row"] for link in its_turns] == [link["row"] for link in links[48:52]]


def test_a_damaged_file_is_named_and_hides_no_other_version(project):
    first = project.run().version
    second = project.prompts(questions(6)).run().version
    storage = project.storage
    manifest = storage.get(f"versions/{second}/manifest.json")
    for key, damaged in [
        (f"versions/{second}/manifest.json", manifest[:500]),
        (f"versions/{second}/manifest.json", b""),
        (f"versions/{second}/manifest.json", manifest.replace(b'"retention"', b'"retentiom"')),
        ("latest.json", b"{"),
        ("work/dataset.json", b"{"),
    ]:
        intact = storage.get(key)
        storage.put(key, damaged)
        shown = page(storage)
        assert text_in(shown).count(f"{key} is damaged") == 1
        assert len(listed(storage, **link_named(shown, first))) == 5
        storage.put(key, intact)
    storage.put(f"versions/{second}/manifest.json", b"{")
    assert "is damaged" in refused(storage, 502, view="rows", version="latest")
    in_terminal = CliRunner().invoke(app, ["versions", storage.uri])
    assert first in in_terminal.output and f"{second}/manifest.json is damaged" in str(in_terminal.exception)


def test_a_row_says_where_it_came_from_unless_it_was_generated(project):
    project.prompts(["One", "Two"]).run()
    (shard,) = Path(project.recipe.uri).glob("versions/*/data/*.parquet")
    table = pq.read_table(shard)
    table = table.select([name for name in table.column_names if name != "origin"])
    pq.write_table(table.append_column("origin", pa.array(["imported", "generated"])), shard)
    links = listed(project.storage, version="latest", order="stored")
    assert [re.findall(r"<dt>origin<dd>(\w+)", page(project.storage, **link)) for link in links] == [["imported"], []]


@pytest.mark.parametrize("folder", sorted(DATA.glob("format-1*/out/*")), ids=lambda folder: folder.name)
def test_every_page_of_a_released_data_set_opens(folder, tmp_path):
    storage = open_storage(str(shutil.copytree(folder, tmp_path / "set")))
    files = storage.list("")
    report = page(storage, **link_named(page(storage), "Report"))
    stored = max(folder.glob("versions/*/report.html")).read_text()
    assert html.unescape(re.search('sandbox="allow-scripts" srcdoc="([^"]*)"', report)[1]) == stored
    links = listed(storage, version="latest")
    assert len(listed(storage, version="latest", order="most_score")) == len(links) > 0
    assert all(tokens_in(page(storage, **link)) for link in links if ": " not in link["row"])
    for gone in storage.list("withdrawn"):
        heir = json.loads(storage.get(gone))["replaced_by"]
        assert len(listed(storage, version=Path(gone).stem)) == len(listed(storage, version=heir)) > 0
    assert "0 rows added" in page(storage, view="diff", old="latest", new="latest") and storage.list("") == files
