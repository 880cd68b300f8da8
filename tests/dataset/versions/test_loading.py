"""`tracemill.load`, and the public copy that `pull` makes."""

import pickle
import shutil
from pathlib import Path

import datasets
import pyarrow as pa
import pytest
from huggingface_hub import DatasetCard

import tracemill
from tests.docs.manual import block_with
from tests.support.pages import printed
from tests.support.project import ROOT, questions
from tests.support.stored import holders
from tracemill.dataset.records import DATA
from tracemill.dataset.versions.reader import open_version
from tracemill.errors import FatalError, UsageError
from tracemill.storage import open_storage

RELEASED = sorted(path.parent for path in ROOT.glob("tests/data/format-1*/out/*/versions/*/manifest.json"))


def kept_on_this_host(home):
    return b"".join(path.read_bytes() for path in home.glob("loaded/*/*.arrow"))


def from_the_hub(folder, cache):
    """What `datasets` makes of a repository with these files."""
    return datasets.load_dataset(str(folder), cache_dir=str(cache))


@pytest.mark.parametrize("place", ["folder", "shared files on S3"])
def test_load_gives_the_rows_of_the_latest_version_or_of_a_named_one(project, place, request, caplog):
    output = {"validation_share": 0.3}
    if place != "folder":
        output |= {"uri": request.getfixturevalue("s3").uri, "share_files": True}
    uri = project.prompts([*questions(12), "[stray]"]).set(output=output).recipe.uri
    first = project.run().folder
    train, validation = project.rows("data/train"), project.rows("data/validation")

    assert tracemill.load(uri).to_list() == train and tracemill.load(uri, "validation").to_list() == validation

    project.prompts(questions(20)).run()
    caplog.set_level("INFO", "tracemill")
    caplog.clear()
    assert tracemill.load(uri).to_list() == project.rows("data/train") != train
    assert tracemill.load(f"{uri}/{first}").to_list() == train
    fetched = len(open_version(uri).files("data/train")) - len(open_version(f"{uri}/{first}").files("data/train"))
    assert caplog.text.count("Loading data/") == fetched > 0
    with pytest.raises(UsageError, match="has no split 'test', only train and validation"):
        tracemill.load(uri, "test")


def test_loaded_rows_are_mapped_from_the_disk_and_a_damaged_shard_is_refused(project, own_home):
    project.prompts(questions(40, "[long]")).run()
    (shard,) = Path(project.recipe.uri).glob("versions/*/data/*")
    whole = shard.read_bytes()
    shard.write_bytes(whole[:100] + bytes([whole[100] ^ 1]) + whole[101:])
    with pytest.raises(FatalError, match="does not match its checksum"):
        tracemill.load(project.recipe.uri)
    assert not kept_on_this_host(own_home)

    shard.write_bytes(whole)
    before = pa.total_allocated_bytes()
    rows = tracemill.load(Path(project.recipe.uri))
    assert len(rows) == 40 and pa.total_allocated_bytes() - before < rows.data.nbytes / 10


def test_a_forgotten_row_leaves_this_host_at_once_and_another_at_its_next_load(project, own_home, new_home):
    project.prompts([*questions(4), "Zebulon's secret"]).run()
    uri = project.recipe.uri
    elsewhere = new_home()

    def load_on(home):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRACEMILL_HOME", str(home))
            return tracemill.load(uri).map(lambda row: {"length": len(row["input_ids"])})

    assert len(load_on(own_home)) == len(load_on(elsewhere)) == 5 and b"Zebulon" in kept_on_this_host(own_home)

    printed("forget", project.path, "--id", 5, "--apply")

    assert not kept_on_this_host(own_home)
    assert len(load_on(elsewhere)) == 4 and b"Zebulon" not in kept_on_this_host(elsewhere)


@pytest.mark.parametrize("what", [("--id", 5), ("--source", "set")], ids=["withdrawn version", "no version left"])
def test_a_forgotten_row_leaves_a_host_whose_load_is_refused(project, own_home, new_home, monkeypatch, what):
    first = project.prompts([*questions(4), "Zebulon's secret"]).run().folder
    root = Path(project.recipe.uri)
    uri = root / first if "--id" in what else root
    tracemill.load(uri)
    root.rename(root.with_name("unmounted"))
    with pytest.raises(UsageError, match="Nothing is published"):
        tracemill.load(uri)
    root.with_name("unmounted").rename(root)
    monkeypatch.setenv("TRACEMILL_HOME", str(new_home()))
    printed("forget", project.path, *what, "--apply")
    monkeypatch.setenv("TRACEMILL_HOME", str(own_home))
    assert b"Zebulon" in kept_on_this_host(own_home)

    with pytest.raises(UsageError, match=r"was withdrawn|Nothing is published"):
        tracemill.load(uri)

    assert not kept_on_this_host(own_home)


def test_a_trials_rows_stay_when_a_version_is_loaded(project):
    trial = tracemill.load(tracemill.run(project.path, trial=2).uri)
    project.run()
    assert len(tracemill.load(project.recipe.uri)) == 5
    assert len(pickle.loads(pickle.dumps(trial))) == 2  # as `map` hands it to other processes


@pytest.mark.parametrize("version", RELEASED, ids=lambda path: path.parents[1].name)
def test_what_a_release_has_published_loads_and_can_be_passed_on(version, tmp_path):
    uri = shutil.copytree(version.parents[1], tmp_path / "set")
    stored = open_version(str(uri))
    expected = [row for file in stored.files("data/train") for row in stored.table(file).to_pylist()]

    rows = tracemill.load(uri)
    tracemill.pull(str(uri), tmp_path / "copy")

    assert rows.column_names == DATA.names and rows.select_columns(list(expected[0])).to_list() == expected
    assert from_the_hub(tmp_path / "copy", tmp_path / "cache")["train"].to_list() == expected
    assert "matches its manifest" in (said := printed("verify", tmp_path / "copy")) or "is sound" in said


def test_a_public_copy_has_the_published_rows_a_valid_card_and_nothing_private(project, server, s3, tmp_path):
    rows = [{"prompt": text, "client": "a"} for text in ("Quarantined [stray]", *questions(12))]
    project.prompts(rows).set(
        sources=[{"path": "set.jsonl", "where": {"client": ["a", "Acme"]}, "sampling": {"temperature": 0.3}}],
        output={"uri": s3.uri, "share_files": True, "validation_share": 0.3, "exports": ["sft"]},
    ).run()
    private = ("Quarantined [stray]", "Acme", s3.uri, server.url, str(tmp_path.parent))
    assert all(holders(project.storage, text) for text in private)
    copy = tmp_path / "my-traces"

    said = printed("pull", project.recipe.uri, copy)

    upload = block_with("docs/training.md", "sh", "hf upload").command_lines()[-1]
    assert "12 rows are in" in said and upload in said.replace(f"{tmp_path}/", "")
    assert {path.name for path in copy.iterdir()} == {"data", "README.md", "manifest.json", "draft_vocab.json"}
    assert holders(open_storage(str(copy)), *private) == []
    card = DatasetCard.load(copy / "README.md")
    assert card.data.task_categories == ["text-generation"] and '{"temperature": 0.3}' in card.text
    assert "quarantine/" not in card.text
    splits = from_the_hub(copy, tmp_path / "cache")
    assert {name: split.to_list() for name, split in splits.items()} == {
        name: project.rows(f"data/{name}") for name in ("train", "validation")
    }

    with (copy / "README.md").open("a") as file:
        file.write("A licence.")
    assert "is sound: 3 files, 12 published rows." in printed("verify", copy)
    assert "Question 3" in printed("show", copy, "--text", "Question 3", "--rows", 20)
    assert tracemill.load(copy).to_list() == project.rows("data/train")
    assert "speculators train" in tracemill.pull(str(copy), tmp_path / "export", "speculators").script
    with pytest.raises(UsageError, match="--since is for a trainer's files"):
        tracemill.pull(project.recipe.uri, tmp_path / "new", since=project.manifest.version)
