"""Takedowns. What is forgotten is looked for in every stored file, however that is packed."""

import itertools
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from tests.support.project import cli, last_user_turn, not_in_ci, questions, wait_for
from tests.support.stored import holders
from tracemill import pull
from tracemill.dataset import journal, origins
from tracemill.dataset.forgetting import forget
from tracemill.dataset.journal import unfinished
from tracemill.dataset.journal.unfinished import Stretch, encode_stretches
from tracemill.dataset.prompts import prompts_of
from tracemill.dataset.prune import prune
from tracemill.dataset.records import FollowUp, Script
from tracemill.dataset.versions.reader import all_versions, open_version
from tracemill.dataset.versions.verify import verify
from tracemill.errors import FatalError, UsageError
from tracemill.model.messages import Message
from tracemill.recipe import load_recipe
from tracemill.recipe.connections import Connections
from tracemill.steps.generate import generate
from tracemill.steps.pipeline import run_recipe
from tracemill.storage import LocalStorage, StorageError, hold, open_storage
from tracemill.storage.s3 import S3Storage

SECRET = "Zebulon lives at Quarry Lane"


def apply(project, source=None, ids=()):
    return "\n".join(forget(project.recipe, Connections(), source, ids, apply=True))


@pytest.mark.parametrize("place", ["folder", not_in_ci("shared on s3")])
def test_a_row_is_gone_from_everywhere_for_good_and_nothing_else_is(project, server, request, tmp_path, place):
    if place != "folder":
        project.set(output={"uri": request.getfixturevalue("s3").uri, "share_files": True})
    project.set(output={"exports": ["specforge", "messages"], "shard_mb": 0.01}, generate={"chunk_size": 10})
    clean = project.prompts(questions(20)).run().version
    first = project.prompts([SECRET, *questions(20)]).run().version
    project.prompts([SECRET, *questions(22)]).set(retention={"pinned": [first]}).run()
    (row,) = (row for row in project.rows() if last_user_turn(row) == SECRET)
    stretch = Stretch(
        row["conversation_id"], "0" * 32, "", "a", "b", "s", pa.array(row["input_ids"], pa.int32()).to_numpy()
    )
    project.storage.put("work/unfinished/run/00000/a/0.seg", encode_stretches([stretch]))
    traces, files = ("Zebulon", str(row["input_ids"])[1:-1]), project.storage.list("")
    assert len(holders(project.storage, *traces)) > 10
    assert row["id"] in cli("show", project.recipe.uri, "--text", "zebulon")

    said = cli("forget", project.path, "--id", row["id"])
    assert said.count("1 row of 1 prompt. It would be withdrawn") == 2 and project.storage.list("") == files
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
    project.prompts([f" {SECRET.upper()}", *questions(22)]).run()
    assert len(project.rows()) == 22 and project.manifest.sources[0].input.filtered_by == {"forgotten": 1}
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
        (None, ["99"], "No stored row has"),
        ("sett", [], "Did you mean set"),
    ]:
        with pytest.raises(UsageError, match=message):
            apply(project, source, ids)
    run = project.planned()
    with run.hold.kept(run.stop, then_release=True), pytest.raises(FatalError, match="is under way"):
        apply(project, "b", ["1"])
    assert len(project.rows()) == 6 and "1 row of 1 prompt." in apply(project, "b", ["1"])


@pytest.mark.slow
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
        shutil.copytree(Path(__file__).parents[2] / "data/format-1", tmp_path / "sample") / "sample.yaml"
    )
    version = open_version(recipe.uri)
    row = version.table(version.files("data/")[0]).to_pylist()[0]
    list(forget(recipe, Connections(), None, [row["id"]], apply=True))
    amended = open_version(recipe.uri)
    assert verify(amended) == [] and not holders(open_storage(recipe.uri), str(row["input_ids"])[1:-1])
    assert pull(recipe.uri, tmp_path / "pulled", "specforge").rows == amended.manifest.counts.published < 4
    run_recipe(recipe)  # its server is a closed port
    assert open_version(recipe.uri).manifest.statistics.rows == amended.manifest.statistics.rows


def talk(*turns):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]}


def source(project, **settings):
    return project.set(sources=[{"path": "set.jsonl", **settings}])


def test_the_owner_of_a_shared_first_turn_goes_alone_and_costs_the_others_nothing(project, server):
    project.prompts([*(talk("Hi", "Hello", f"Topic{n}x") for n in range(30)), "Hi"]).run()
    server.stop()
    for left in (30, 29, 28):  # the turn passes from one to the next, whichever has generated it
        (owner,) = (row for row in project.rows() if row["turn"] == 0)
        assert "Other rows begin with the same turn" in apply(project, ids=[owner["id"]])
        project.run()
        assert project.manifest.counts.selected == left
        assert not holders(project.storage, f"Topic{int(owner['source_id']) - 1}x")
    (made_it,) = {
        trace.generation.conversation
        for file in journal.compact(project.storage)
        for trace in journal.read_traces(project.storage, file).values()
        if trace.generation.parent is None
    }
    apply(project, ids=[made_it])
    project.run()
    assert project.manifest.counts.selected == 27


def test_rows_that_differ_only_in_the_assistants_context_or_their_own_system_prompt_stay(project):
    rows = [talk("Hi", f"Context{n}x", "Go on") for n in range(8)]
    rows += [{"system": f"Persona{n}x", "prompt": "Who are you?"} for n in range(2)]
    source(project.prompts(rows), turns="last").run()
    apply(project, ids=["3", "9"])
    project.prompts(rows[3:] + rows[:3]).run()
    assert len(project.rows()) == 8 and not holders(project.storage, "Context2x", "Persona0x")


@pytest.mark.parametrize(
    "other",
    [{"system": {"replace": "Be brief."}}, {"template": "About {{ topic }}: {{ prompt }}"}],
    ids=["system", "template"],
)
def test_a_row_goes_under_every_setting_and_number_that_it_has_had_or_will_have(project, other):
    rows = [{"prompt": text, "topic": f"T{n}"} for n, text in enumerate([SECRET, *questions(3)])]
    source(project.prompts(rows), **other).run()
    source(project.prompts(rows[::-1])).run()
    project.storage.delete(project.storage.list("work/staged"))  # as `prune` does in time
    apply(project, ids=[next(row["id"] for row in project.rows() if last_user_turn(row) == SECRET)])
    assert not holders(project.storage, "Zebulon")
    assert [version.manifest.counts.published for version in all_versions(project.storage)] == [3, 3]
    for later in ({"system": {"replace": "Be kind."}}, {"template": "{{ prompt }} ({{ topic }})"}):
        source(project, **later).run()
        assert len(project.rows()) == 3 and not holders(project.storage, "Zebulon")


def test_a_second_sources_copy_leaves_the_manifests_sample(project):
    project.prompts([*questions(3), SECRET]).prompts([{"question": SECRET, "id": "z"}, {"question": "B"}], "b.jsonl")
    project.set(sources=[{"path": "set.jsonl"}, {"path": "b.jsonl"}]).run()
    apply(project, "set", ["4"])
    assert not holders(project.storage, "Zebulon") and len(project.rows()) == 4


def test_a_sources_unfinished_replies_go_with_it(project):
    project.prompts([SECRET], "bad.jsonl").set(sources=[{"path": "set.jsonl"}, {"path": "bad.jsonl"}])
    prompts = list(prompts_of(project.storage, project.planned().folder.plan().selection))
    stretches = [Stretch(each.id, each.id, "", "a", each.id, "s", np.array([7], np.int32)) for each in prompts]
    project.storage.put("work/unfinished/run/00000/a/0.seg", encode_stretches(stretches))
    apply(project, "bad")
    left = unfinished.for_chunk(project.storage, "later", 0, {each.id for each in prompts}, set())
    assert left.keys() == {each.id for each in prompts if each.source == "set"}


@pytest.mark.parametrize("only_in", ["the journal", "a trial"])
def test_a_row_that_was_never_published_can_be_forgotten(project, only_in):
    project.prompts([SECRET, "One"])
    if only_in == "a trial":
        trial = open_version(f"{project.recipe.uri}/{run_recipe(project.recipe, trial=2).folder}")
        (name,) = (row["id"] for row in trial.table(trial.files("data/")[0]).to_pylist() if row["source_id"] == "1")
    else:
        name = "1"
        generate(project.planned(), 0)
    assert "Removed 1 stored reply," in apply(project, ids=[name])
    project.run()
    assert len(project.rows()) == 1 and not holders(project.storage, "Zebulon")


def test_repeating_the_command_spares_the_row_that_has_the_number_now(project):
    project.prompts([SECRET, "One", "Two"]).run()
    apply(project, ids=["1"])
    project.prompts(["One", "Two"]).run()
    assert "was forgotten before" in apply(project, ids=["1"]) and len(project.rows()) == 2


@pytest.mark.parametrize("place", ["folder", pytest.param("s3", marks=pytest.mark.slow)])
def test_a_run_that_was_paused_past_its_hold_writes_nothing_back(project, server, request, monkeypatch, place):
    if place == "s3":
        project.set(output={"uri": request.getfixturevalue("s3").uri})
    server.b.gate_file = str(gate := project.folder / "gate")
    project.prompts([SECRET, "One"]).run()
    gate.touch()
    project.prompts([SECRET, "One", "Two [gated]"]).set(sampling={"samples": 2})
    brief = "from tracemill.storage import hold; hold.LAPSE_SECONDS = 2; from tracemill.cli import main; main()"
    with subprocess.Popen([sys.executable, "-c", brief, "run", project.path], stderr=subprocess.PIPE) as paused:
        try:
            wait_for(lambda: len(server.ledger) == 4, 90)
            paused.send_signal(signal.SIGSTOP)
            monkeypatch.setattr(hold, "LAPSE_SECONDS", 2)
            wait_for(lambda: not hold.live_holder(project.storage))
            apply(project, ids=["1"])
            files = project.storage.list("")
        finally:
            gate.unlink()
            paused.send_signal(signal.SIGCONT)
        assert b"was silent for too long" in paused.communicate()[1] and paused.returncode == 1
    assert project.storage.list("") == files
    monkeypatch.setattr(hold, "LAPSE_SECONDS", 30)
    project.run()  # which uploads what the paused one has spooled
    assert len(project.rows()) == 4 and not holders(project.storage, "Zebulon")


@pytest.mark.parametrize("fate", ["it had no other rows", "its replacement was pruned", "no version is left"])
def test_pull_since_a_withdrawn_version_lists_its_rows_whatever_became_of_it(project, tmp_path, fate):
    first = project.prompts([SECRET, "One"] if "pruned" in fate else [SECRET]).run().version
    (gone,) = (row["id"] for row in project.rows() if last_user_turn(row) == SECRET)
    if fate != "no version is left":
        project.prompts([SECRET, "One", "Two"]).run()
    apply(project, ids=[gone])
    prune(project.recipe, Connections(), apply=True, generations=False, keep=1)
    pulled = pull(project.recipe.uri, tmp_path / "since", "sft", since=first)
    assert gone in (tmp_path / "since/removed.txt").read_text().split()
    assert pulled.rows == (0 if fate == "no version is left" else 2)


def test_pull_since_a_pruned_version_is_refused_with_the_way_on(project, tmp_path):
    first = project.run().version
    project.prompts(questions(6)).run()
    prune(project.recipe, Connections(), apply=True, generations=False, keep=1)
    with pytest.raises(UsageError, match="in place of your copy"):
        pull(project.recipe.uri, tmp_path / "since", "sft", since=first)


@pytest.mark.slow
def test_a_buckets_old_object_versions_are_removed_or_said_to_remain(project, s3, monkeypatch):
    client, bucket = Connections().s3_client(None), f"versioned-{s3.uri[-8:]}"
    client.create_bucket(Bucket=bucket)
    client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    for text in (b"old", b"new"):
        client.put_object(Bucket=bucket, Key="set-2/file", Body=text)
    project.set(output={"uri": f"s3://{bucket}"}).prompts([SECRET, "One"]).run()

    def denied(*_, **__):
        raise StorageError("S3 denied access")

    with monkeypatch.context() as without_rights:
        without_rights.setattr(S3Storage, "old_copies", denied)
        assert "THE ROWS REMAIN" in apply(project, ids=["1"])
    assert "were removed" in apply(project, ids=["1"])
    versions = client.list_object_versions(Bucket=bucket)["Versions"]
    old = {each["Key"] for each in versions if not each["IsLatest"] and "/holds/" not in each["Key"]}
    assert old == {"set-2/file"} and len(project.rows()) == 1 and not holders(project.storage, "Zebulon")


def test_the_marks_in_stored_takedowns_never_change():
    said = [Message("system", "Be brief."), Message("user", "Solve:  CAFÉ!")]
    script = Script((Message("user", "Hi"),), (FollowUp((Message("user", "More"),)),))
    assert origins.row_mark({"prompt": "Café", "level": 2, "hint": None, "tags": ["a"]}) == 2309844091047461924
    assert origins.gist(said, (), origins.template_words("Solve: {{ q }}!")) == 17110555787446236198
    assert origins.text_marks(said[1:], ["Café"]) == [15730841854739785939]
    assert origins.turn_marks(script) == [10795215548071695342, 10105550792909891830]


def test_rows_that_were_stored_without_their_origins_are_found_by_their_words(project, server):
    rows = [SECRET, talk("Hi", "Hello", "Quarry"), talk("Hi", "Hello", "Other"), "One"]
    source(project.prompts(rows), system={"replace": "Be brief."}).run()
    source(project.prompts([SECRET, "One"]), template="Answer this: {{ prompt }}").run()
    source(project.prompts(rows[::-1])).run()
    project.storage.delete([*project.storage.list("work/origins"), *project.storage.list("work/staged")])
    server.stop()
    ids = [row["id"] for row in project.rows() if "Quarry" in str(row["messages"])]  # SECRET has it too
    assert "known by its words" in apply(project, ids=ids)
    source(project, system={"replace": "Be brief."}).run()
    assert project.manifest.counts.selected == 2 and not holders(project.storage, "Quarry")
