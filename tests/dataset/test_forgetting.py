"""Takedowns. What is forgotten is looked for in every stored file, however that is packed."""

import itertools
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.project import cli, last_user_turn, not_in_ci, questions
from tracemill import pull
from tracemill.dataset.forgetting import forget
from tracemill.dataset.journal.files import decode_segment
from tracemill.dataset.journal.unfinished import Piece, encode_pieces
from tracemill.dataset.storage import LocalStorage, open_storage
from tracemill.dataset.versions.reader import all_versions, open_version
from tracemill.dataset.versions.verify import verify
from tracemill.errors import FatalError, UsageError
from tracemill.recipe import load_recipe
from tracemill.recipe.connections import Connections
from tracemill.steps.pipeline import run_recipe

SECRET = "Zebulon lives at Quarry Lane"


def holders(storage, *texts):
    def unpacked(key):
        data = storage.get(key)
        if key.endswith(".parquet"):
            return str(pq.read_table(pa.BufferReader(data)).to_pylist())
        return str(decode_segment(data, key).to_pylist()) if key.endswith(".seg") else data.decode(errors="replace")

    return [
        key
        for key in storage.list("")
        if any(text.replace(" ", "") in unpacked(key).replace(" ", "") for text in texts)
    ]


def apply(project, source=None, ids=()):
    return "\n".join(forget(project.recipe, Connections(), source, ids, apply=True))


@pytest.mark.parametrize("place", ["folder", not_in_ci("shared on s3")])
def test_a_row_is_gone_from_everywhere_for_good_and_nothing_else_is(project, server, request, tmp_path, place):
    if place != "folder":
        project.set(output={"uri": request.getfixturevalue("s3").uri, "share_files": True})
    going_on = {
        "messages": [
            {"role": role, "content": text} for role, text in (("user", SECRET), ("assistant", "A"), ("user", "B"))
        ]
    }
    project.set(output={"exports": ["specforge", "messages"], "shard_mb": 0.01}, generate={"chunk_size": 10})
    clean = project.prompts(questions(20)).run().version
    first = project.prompts([SECRET, going_on, *questions(20)]).run().version
    project.prompts([SECRET, going_on, *questions(22)]).set(retention={"pinned": [first]}).run()
    (row,) = (row for row in project.rows() if last_user_turn(row) == SECRET)
    piece = Piece(
        row["conversation_id"], "0" * 32, "", "a", "b", "s", pa.array(row["input_ids"], pa.int32()).to_numpy()
    )
    project.storage.put("work/unfinished/run/00000/a/0.seg", encode_pieces([piece]))
    traces, files = ("Zebulon", str(row["input_ids"])[1:-1]), project.storage.list("")
    assert len(holders(project.storage, *traces)) > 10
    assert row["id"] in cli("show", project.recipe.uri, "--text", "zebulon")

    said = cli("forget", project.path, "--id", row["id"])
    assert said.count("2 rows of 2 prompts. It would be withdrawn") == 2 and project.storage.list("") == files
    cli("forget", project.path, "--id", row["id"], "--apply")
    assert holders(project.storage, *traces) == []
    versions = all_versions(project.storage)
    assert [(v.manifest.counts.published, verify(v)) for v in versions] == [(20, []), (20, []), (22, [])]
    assert versions[0].name == clean and f"{first} was withdrawn" in cli("versions", project.recipe.uri)
    assert f"{versions[1].name} has its other rows" in cli("verify", f"{project.recipe.uri}/versions/{first}", status=2)
    pulled = pull(project.recipe.uri, tmp_path / "since", "sft", since=first)
    assert pulled.rows == 2 and row["id"] in pulled.removed

    server.stop()
    cli("prune", project.path, "--keep", 1, "--generations", "--apply")
    assert versions[1].name in [version.name for version in all_versions(project.storage)]  # by the old name's pin
    project.prompts([f" {SECRET.upper()}", going_on, *questions(22)]).run()
    assert len(project.rows()) == 22 and project.manifest.sources[0].input.filtered_by == {"forgotten": 2}
    assert holders(project.storage, *traces, "ZEBULON") == []


def test_a_source_is_gone_and_refused_from_then_on(project, server):
    project.prompts([SECRET, f"{SECRET} [empty]", *questions(8, SECRET), {"prompt": ""}], "bad.jsonl")
    alone = project.set(sources=[{"path": "bad.jsonl"}]).run()
    project.set(sources=[{"path": "set.jsonl"}, {"path": "bad.jsonl"}]).run()
    assert f"{alone.version} has 10 rows of 10 prompts. It is withdrawn, with no replacement" in apply(project, "bad")
    assert not holders(project.storage, "Zebulon") and len(project.rows()) == project.manifest.counts.selected == 5
    server.stop()
    with pytest.raises(UsageError, match="source bad has been forgotten"):
        project.run()
    with pytest.raises(FatalError, match="removed by `forgotten`"):
        project.prompts([SECRET], "bad.jsonl").set(sources=[{"path": "bad.jsonl", "name": "renamed"}]).run()
    project.set(sources=[{"path": "set.jsonl"}]).run()
    assert len(project.rows()) == 5


def test_what_is_unclear_removes_nothing(project):
    project.prompts(["Other"], "b.jsonl").set(sources=[{"path": "set.jsonl"}, {"path": "b.jsonl"}]).run()
    for source, ids, message in [
        (None, ["1"], "names several prompts"),
        (None, ["99"], "No version has"),
        ("sett", [], "Did you mean set"),
    ]:
        with pytest.raises(UsageError, match=message):
            apply(project, source, ids)
    run = project.planned()
    with run.hold.kept(run.stop, then_release=True), pytest.raises(FatalError, match="is under way"):
        apply(project, "b", ["1"])
    assert len(project.rows()) == 6 and "1 row of 1 prompt." in apply(project, "b", ["1"])


def test_it_is_completed_after_a_kill_before_any_write(project, tmp_path, monkeypatch):
    project.prompts([SECRET, "One"]).set(output={"exports": ["messages"]}).run()
    project.prompts([SECRET, "One", "Two"]).run()
    stored = shutil.copytree(project.recipe.uri, tmp_path / "stored")
    for lives in itertools.count():
        shutil.rmtree(project.recipe.uri)
        shutil.copytree(stored, project.recipe.uri)
        writes = itertools.count()

        def dying(write, lives=lives, writes=writes):
            return lambda self, key, *data: (
                1 / 0 if "work/holds" not in str(key) and next(writes) == lives else write(self, key, *data)
            )

        with monkeypatch.context() as mortal:
            for name in ("put", "create", "copy", "delete"):
                mortal.setattr(LocalStorage, name, dying(getattr(LocalStorage, name)))
            try:
                apply(project, ids=["1"])
                break
            except ZeroDivisionError:
                pass
        apply(project, ids=["1"])
        assert not holders(project.storage, "Zebulon"), lives
        assert [(v.manifest.counts.published, verify(v)) for v in all_versions(project.storage)] == [(1, []), (2, [])]
        assert len(project.rows()) == 2
    assert lives > 20


def test_a_row_of_the_first_release_can_be_forgotten(tmp_path):
    recipe = load_recipe(
        shutil.copytree(Path(__file__).parents[1] / "data/format-1", tmp_path / "sample") / "sample.yaml"
    )
    version = open_version(recipe.uri)
    row = version.table(version.files("data/")[0]).to_pylist()[0]
    list(forget(recipe, Connections(), None, [row["id"]], apply=True))
    amended = open_version(recipe.uri)
    assert verify(amended) == [] and not holders(open_storage(recipe.uri), str(row["input_ids"])[1:-1])
    assert pull(recipe.uri, tmp_path / "pulled", "specforge").rows == amended.manifest.counts.published < 4
    run_recipe(recipe)  # its server is a closed port
    assert open_version(recipe.uri).manifest.counts.published == amended.manifest.counts.published
