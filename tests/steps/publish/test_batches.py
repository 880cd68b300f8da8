"""Any number of workers share the writing of a version, and a killed publish goes on from what it has."""

import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest

from tests.support.forks import run_and_kill
from tests.support.project import TRACEMILL, cli, not_in_ci, questions, wait_for
from tracemill.dataset import prune
from tracemill.dataset.journal.files import decode_segment
from tracemill.dataset.versions.reader import open_version
from tracemill.dataset.versions.ready import ReadyFiles
from tracemill.errors import FatalError
from tracemill.steps import publish as publishing
from tracemill.steps.generate import generate
from tracemill.steps.publish import count_batches, jobs, publish, shards, shuffle, write
from tracemill.steps.run import Run
from tracemill.steps.validate import validate
from tracemill.storage import LocalStorage

OUTPUT = {"shard_mb": 0.012, "exports": ["specforge", "messages"], "validation_share": 0.2, "draft_vocab_size": 50}


class Killed(BaseException):
    pass


@pytest.fixture
def small_jobs(monkeypatch):
    monkeypatch.setattr(jobs, "_WRITE_SHARDS", 2)
    monkeypatch.setattr(jobs, "_SHUFFLE_FILES", 2)
    monkeypatch.setattr(publishing, "_JOBS_IN_A_BATCH", 1)


@pytest.fixture
def built(monkeypatch):
    """The id of each row that is built from its record."""
    ids, build = [], shards._build

    def counted(chat, verdicts, traces):
        ids.extend(verdicts["id"].to_pylist())
        return build(chat, verdicts, traces)

    monkeypatch.setattr(shards, "_build", counted)
    return ids


@contextmanager
def killed_before(number, pattern=""):
    """From the write with this number on, among those to a key with `pattern`, nothing reaches the folder."""
    numbers, dead = itertools.count(1), []

    def guarded(real):
        def write_or_die(storage, key, *arguments):
            if dead or (
                pattern in f"{key} {arguments[:1] if real.__name__ == 'copy' else ''}" and next(numbers) == number
            ):
                dead.append(key)
                raise Killed
            return real(storage, key, *arguments)

        return write_or_die

    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        for name in ("put", "create", "copy", "replace", "delete"):
            patch.setattr(LocalStorage, name, guarded(getattr(LocalStorage, name)))
        yield dead


def mixed(count):
    """Prompts for every folder of a version, and conversations that share their first reply."""
    turns = [("user", "Hello"), ("assistant", "Hi")]
    chats = [[*turns, ("user", question)] for question in questions(4, "again")]
    rows = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in chats]
    return [*rows, *questions(1, "[unclosed]"), *questions(count)]


def validated(project):
    run = project.planned()
    for chunk in run.folder.plan().chunks:
        generate(run, chunk.index)
    validate(run)
    return run


def in_batches(run, chance=None, workers=None):
    """What the tasks `shuffle` and `write` do. With `chance`, they come in any order, and some twice or never."""
    count = count_batches(run)
    count = count and (workers or count)
    for step in (shuffle, write):
        for batch in chance.choices(range(count), k=2 * count) if chance else range(count):
            step(Run.open(run.ref, run.connections), batch, count)
    return count


def bulk(project):
    """All of the latest version that doesn't name its run."""
    own = ("README.md", "report.html", "draft_vocab.json")
    return [file for file in project.manifest.files if file.path not in own], project.manifest.version.split("-")[1]


def undisturbed(project):
    """What one process publishes from a copy of the data set as it is now."""
    shutil.rmtree(project.folder / "copy", ignore_errors=True)
    shutil.copytree(project.folder / "out", project.folder / "copy")
    shutil.rmtree(project.folder / "copy/set/work/publishing", ignore_errors=True)
    publish(validated(project.set(output={"uri": "copy"})))
    found = bulk(project)
    project.set(output={"uri": "out"})
    return found


def waiting_rows(project):
    """The ids in the shards that a publish has finished and not committed."""
    files = (Path(project.recipe.uri, key) for key in project.storage.list("work/publishing") if "/ready/" in key)
    return [id_ for file in files if file.read_bytes()[:4] == b"PAR1" for id_ in pq.read_table(file)["id"].to_pylist()]


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 3)), *map(not_in_ci, range(4, 24))]
)
def test_the_version_is_the_same_whatever_the_workers_and_the_kills(project, small_jobs, built, monkeypatch, seed):
    chance = random.Random(seed)
    output = OUTPUT | {"shard_mb": chance.choice([0.004, 0.012]), "share_files": chance.random() < 0.3}
    project.set(output=output, generate={"chunk_size": 8}, validate={"drift": False})
    if seed % 2:  # on top of an earlier version, which lacks an export
        publish(validated(project.prompts(mixed(15)).set(output={"exports": ["messages"]})))
    run = validated(project.prompts(mixed(40)).set(output=output))
    expected = undisturbed(project)
    before = project.storage.list("latest.json"), project.storage.folders("versions")

    note, finished = ReadyFiles.note, set()

    def noted(ready, content, files):
        standing = note(ready, content, files)
        assert content not in finished  # nothing that was finished is made again
        finished.add(content)
        return standing

    monkeypatch.setattr(ReadyFiles, "note", noted)
    kills = 0
    for pattern in ("parcels", "ready", "ready", "ready"):
        with killed_before(chance.randint(1, 8), pattern) as dead:
            in_batches(run, chance, workers=chance.randint(1, 5))
        kills += bool(dead)
        assert project.storage.folders("versions") == before[1]
        if chance.random() < 0.5:  # as `tracemill run` does
            run = validated(project)
    assert kills == 4 or seed % 2  # a night may have all its few shards before a kill is due
    for pattern in ("", "versions/"):
        with killed_before(chance.randint(1, 5), pattern) as dead:
            publish(run)
        assert dead
    built.clear()
    publish(run)
    assert not built and bulk(project) == expected and len(project.rows()) == 45
    assert not project.storage.list("work/publishing")


def test_after_the_batches_publish_only_commits_and_a_late_batch_leaves_nothing(project, small_jobs, built):
    run = validated(project.prompts(mixed(40)).set(output=OUTPUT, generate={"chunk_size": 8}))
    count = in_batches(run)
    assert count > 2 and len(built) == len(set(built)) == 46 and not project.storage.list("versions")
    project.storage.delete(project.storage.list("work/journal"))
    publish(run)
    shuffle(run, 0, count)
    write(run, 0, count)
    assert len(built) == 46 and len(project.rows()) == 45
    assert count_batches(run) == 0 and not project.storage.list("work/publishing")


def test_a_small_or_unchanged_version_has_no_batches(project, request):
    assert count_batches(validated(project.prompts(questions(40)).set(output=OUTPUT))) == 0
    project.run()
    request.getfixturevalue("small_jobs")
    assert count_batches(validated(project)) == 0 and not project.storage.list("work/publishing")


def test_a_new_export_of_unchanged_shards_is_shared_too(project, small_jobs, built, monkeypatch):
    publish(validated(project.prompts(questions(40)).set(output=OUTPUT | {"exports": []})))
    built.clear()
    run = validated(project.set(output={"exports": ["sft"]}))
    assert in_batches(run) > 1
    monkeypatch.setattr(ReadyFiles, "store", None)
    publish(run)
    assert not built and sum(file.path.endswith(".jsonl") for file in project.manifest.files) > 3


def test_a_failed_gate_stops_the_batches_too(project, small_jobs):
    run = validated(project.prompts(mixed(40)).set(output=OUTPUT))
    count = count_batches(run)
    run.recipe = project.set(validate={"max_quarantined": 0}).recipe  # as though a cleared `validate` found otherwise
    for step in (
        validate,
        count_batches,
        lambda run: shuffle(run, 0, count),
        lambda run: write(run, 0, count),
        publish,
    ):
        with pytest.raises(FatalError, match="max_quarantined"):
            step(run)
    assert not waiting_rows(project) and not project.storage.list("versions")


@pytest.mark.parametrize(
    "change",
    [
        {"sampling": {"seed": 7}},
        {"refresh": "all"},
        {"sources": [{"path": "set.jsonl", "keep_columns": ["level"]}]},
        {"output": {"validation_share": 0.4}},
        {"output": {"shard_mb": 0.011}},
    ],
    ids=str,
)
def test_no_shard_of_other_settings_or_replies_is_taken_up(project, small_jobs, monkeypatch, change):
    monkeypatch.setattr(publishing, "version_content", lambda *_: "alike")  # so only each file's own digest tells
    in_batches(validated(project.prompts([{"prompt": q, "level": 1} for q in questions(30)]).set(output=OUTPUT)))
    run = validated(project.set(**change))
    expected = undisturbed(project)
    publish(run)
    assert bulk(project) == expected


@pytest.mark.parametrize("part", ["/parcels/", "/ready/"])
def test_a_damaged_working_file_is_made_again(project, small_jobs, part):
    run = validated(project.prompts(questions(30)).set(output=OUTPUT, generate={"chunk_size": 8}))
    expected = undisturbed(project)
    with killed_before(12, "/ready/"):
        in_batches(run)
    for key in project.storage.list("work/publishing"):
        if part in key and not key.endswith((".json", "done")):
            project.storage.put(key, project.storage.get(key)[:-1] + b"!")
    publish(run)
    assert bulk(project) == expected and len(project.rows()) == 30


def test_a_process_that_another_of_its_run_overtakes_ends_well(project, small_jobs, monkeypatch):
    """As when `tracemill finish` is called while Airflow's tasks are writing."""
    run = validated(project.prompts(questions(30)).set(output=OUTPUT))
    count, build = count_batches(run), shards._build

    def overtaken_by(step):
        def build_later(*arguments):
            monkeypatch.setattr(shards, "_build", build)
            step(Run.open(run.ref, run.connections))
            return build(*arguments)

        monkeypatch.setattr(shards, "_build", build_later)

    overtaken_by(lambda other: (overtaken_by(publish), publish(other)))
    write(run, 0, count)
    assert len(project.rows()) == 30 and not project.storage.list("work/publishing")


def test_a_rival_that_writes_the_same_rows_in_other_bytes_takes_the_shards_that_stand(project, small_jobs, monkeypatch):
    """As a host with another release of pyarrow does."""
    run = validated(project.prompts(questions(30)).set(output=OUTPUT))
    write_shard = shards.write_shard

    def overtaken(table, path):
        monkeypatch.setattr(shards, "write_shard", write_shard)
        with killed_before(1, "README"):
            publish(Run.open(run.ref, run.connections))
        write_shard(table.replace_schema_metadata(table.schema.metadata | {b"by": b"another"}), path)

    monkeypatch.setattr(shards, "write_shard", overtaken)
    publish(run)
    version = open_version(project.recipe.uri)
    assert len(project.rows()) == 30
    assert not any(b"by" in version.table(file).schema.metadata for file in version.files("data/"))


def holders_of(text, project):
    """The data set's files that have this text, compressed or not."""
    found = []
    for key in project.storage.list(""):
        data = project.storage.get(key)
        if data.startswith(b"PAR1"):
            data = str(pq.read_table(Path(project.recipe.uri, key)).to_pylist()).encode()
        elif data.startswith(b"TMSEG"):
            data = str(decode_segment(data, key).to_pylist()).encode()
        if text.encode() in data:
            found.append(key)
    return found


@pytest.mark.parametrize("has_base", [False, True])
def test_forgetting_between_the_tasks_leaves_no_text_and_ends_the_run(project, server, small_jobs, has_base):
    rows = [{"id": "x", "prompt": "Private matter"}, *({"id": q, "prompt": q} for q in questions(30))]
    project.set(output=OUTPUT, validate={"drift": False})
    if has_base:
        publish(validated(project.prompts(rows[:10]).set(output={"shard_mb": 1})))
    run = validated(project.prompts(rows).set(output=OUTPUT))
    count = in_batches(run)
    with killed_before(1, "README"):
        publish(run)
    assert {"parcels", "ready", "data"} <= {part for key in holders_of("Private", project) for part in key.split("/")}
    cli("forget", project.path, "--source", "set", "--id", "x", "--apply")
    for step in (lambda run: shuffle(run, 0, count), lambda run: write(run, 0, count), publish):
        with pytest.raises(FatalError, match="start a new run"):
            step(run)
    assert not holders_of("Private", project) and not project.storage.list("work/publishing")
    project.run()
    assert len(project.rows()) == 30 and len(server.ledger) == 31 and not holders_of("Private", project)


def test_pruning_keeps_what_a_killed_publish_can_go_on_from_and_no_more(project, small_jobs, built, monkeypatch):
    def prune_a_day_later():
        with monkeypatch.context() as patch:
            patch.setattr(prune, "QUIET_SECONDS", -1)
            prune.prune(project.recipe, run.connections, apply=True, generations=True)

    in_batches(validated(project.prompts(questions(30)).set(output=OUTPUT | {"shard_mb": 0.01})))  # and given up
    in_batches(run := validated(project.set(output=OUTPUT)))
    with killed_before(1, "README"):
        publish(run)
    prune_a_day_later()
    built.clear()
    publish(validated(project))
    assert not built and len(waiting_rows(project)) == 30
    prune_a_day_later()
    assert not project.storage.list("work/publishing") and len(project.storage.folders("versions")) == 1
    assert len(project.storage.list("work/listings")) == sum(file.holds_replies for file in project.manifest.files)
    assert len(project.rows()) == 30


@pytest.fixture
def many_shards(project):
    """Each row is a shard, so there are five write jobs without a patch."""
    project.prompts(questions(70)).set(output={"shard_mb": 0.0001, "exports": ["sft"], "parallel_writers": 2})
    validated(project)
    return project


@pytest.mark.slow
def test_processes_write_the_same_version_and_end_with_a_killed_run(many_shards, tmp_path):
    project = many_shards
    expected = undisturbed(project)
    scratch = tmp_path / "scratch"
    scratch.mkdir()

    def start():
        written = len(waiting_rows(project))
        command = subprocess.Popen(
            [TRACEMILL, "run", project.path], stderr=subprocess.PIPE, text=True, env=os.environ | {"TMPDIR": scratch}
        )
        wait_for(lambda: len(waiting_rows(project)) > written, 240)
        return command, psutil.Process(command.pid).children(recursive=True)

    def are_gone(processes):
        with suppress(psutil.NoSuchProcess):
            return not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in processes)

    command, children = start()
    with command:
        command.kill()
    assert len(children) == 4  # two, each with its guard
    wait_for(lambda: are_gone(children))

    command, children = start()
    next(child for child in children if child.ppid() != command.pid).send_signal(signal.SIGKILL)
    assert "set output.parallel_writers to less than 2" in " ".join(command.communicate()[1].split())
    assert command.returncode == 1 and not project.storage.list("versions")
    wait_for(lambda: are_gone(children))
    sweep = [sys.executable, "-c", "from tracemill import scratch; scratch.sweep_folders()"]  # as the next run does
    subprocess.run(sweep, env=os.environ | {"TMPDIR": scratch}, check=True)
    assert not list(scratch.glob("*/files"))  # a kill at the wrong instant can leave an empty folder

    assert run_and_kill(project.path, before_write=1, pattern="manifest")
    project.set(output={"parallel_writers": 1}).run()
    assert bulk(project) == expected and len(project.rows()) == 70 and not project.storage.list("work/publishing")
