"""A version takes over the files that its forerunner has already."""

import json
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.project import cli, not_in_ci, questions
from tracemill import pull
from tracemill.dataset.versions import writer
from tracemill.dataset.versions.manifest import shared_key
from tracemill.dataset.versions.reader import all_versions
from tracemill.dataset.versions.verify import verify
from tracemill.steps.generate import generate
from tracemill.steps.publish import publish
from tracemill.steps.validate import validate

OUTPUT = {"shard_mb": 0.03, "exports": ["speculators", "specforge"], "validation_share": 0.1, "draft_vocab_size": 50}


def bulk(manifest):
    return {(file.path, file.sha256): file for file in manifest.files if file.split or file.path.endswith(".jsonl")}


def exported(project, folder):
    pull(project.recipe.uri, folder, "specforge")
    return {path.stem: [json.loads(line) for line in path.open()] for path in folder.glob("*.jsonl")}


def assert_exports_match(project, folder):
    names = ("id", "source", "input_ids", "loss_mask")
    rows = {
        split: [{n: row[n] for n in names} for row in project.rows(f"data/{split}")]
        for split in project.manifest.splits
    }
    assert exported(project, folder) == rows


@pytest.mark.parametrize(
    ("place", "shares"), [("folder", False), ("folder", True), not_in_ci("s3", False), not_in_ci("s3", True)]
)
def test_a_night_stores_only_its_new_rows_and_pruning_harms_no_other_version(
    project, request, tmp_path, place, shares, monkeypatch
):
    project.set(
        output=OUTPUT | {"share_files": shares} | ({"uri": request.getfixturevalue("s3").uri} if place == "s3" else {})
    )
    project.prompts(questions(200)).run()
    first, kind, written = project.manifest, type(project.storage), []
    create = kind.create
    monkeypatch.setattr(kind, "create", lambda self, key, data: written.append(key) or create(self, key, data))
    project.prompts(questions(202)).run()
    before, after = bulk(first), bulk(project.manifest)
    new = [file for key, file in after.items() if key not in before]
    assert len(before) > 10 and before.keys() < after.keys() and sum(file.rows or 0 for file in new) == 2
    uploads = [key for key in written if re.search(r"^files/|/data/|/quarantine/|/ready/\w+$|\.jsonl", key)]
    # The two exports have the same bytes, and the quarantine is empty.
    assert {key.rpartition("/")[2] for key in uploads} == {
        file.sha256 for file in project.manifest.files if file in new or file.path.startswith("quarantine/")
    }
    if (place, shares) == ("folder", False):
        links = [
            Path(project.recipe.uri, "versions", m.version, "data/train-00000.parquet")
            for m in (first, project.manifest)
        ]
        assert links[0].samefile(links[1])

    project.prompts(questions(202)[1:]).run()
    cli("prune", project.path, "--keep", 1, "--apply")
    assert len(all_versions(project.storage)) == 1 and len(project.rows()) == 201
    assert "is sound" in cli("verify", f"{project.recipe.uri}/versions/{project.manifest.version}")
    assert len(project.storage.list("files")) == len({file.sha256 for file in project.manifest.files if file.shared})
    assert_exports_match(project, tmp_path / "pulled")


def test_the_shared_folder_is_not_listed_again_for_each_file(project, s3):
    project.prompts(questions(40)).set(output={"uri": s3.uri, "share_files": True, "shard_mb": 0.01})
    generate(run := project.planned(), 0)
    validate(run)
    listings = []
    s3.relay.cut = lambda data, upwards: listings.extend(re.findall(rb"GET \S*prefix=\S*files%2F", data))
    publish(run)
    assert len(listings) == 2  # before the first write, and to see that the version is whole
    assert sum(file.shared for file in project.manifest.files) > 4


def test_a_shared_file_that_was_stored_in_part_is_written_again(project):
    project.set(output={"share_files": True}).run()
    shard = project.manifest.files[0]
    project.storage.put(shared_key(shard), b"PAR1")
    assert project.run().kind == "published"
    assert project.manifest.files[0].sha256 == shard.sha256 and len(project.rows()) == 5


def test_the_card_of_a_version_with_shared_files_loads_it(project, tmp_path):
    project.prompts(questions(30)).set(output={"share_files": True, "shard_mb": 0.01}).run()
    card = project.storage.get(f"versions/{project.manifest.version}/README.md").decode()
    script = card.split("```python")[1].split("```")[0] + "print(len(rows))"
    env = {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "1"}
    assert subprocess.check_output([sys.executable, "-c", script], env=env, text=True).strip() == "30"


@pytest.mark.slow
def test_small_shards_are_merged_now_and_then(project):
    counts = []
    for night in range(10):
        project.prompts(questions(5 + night)).run()
        counts.append(sum(file.split == "train" for file in project.manifest.files))
    assert counts == [1, 2, 3, 4, 5, 6, 7, 8, 1, 2]


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_whatever_the_nights_change_a_version_has_what_a_first_publish_would(project, tmp_path, seed):
    chance, rows = random.Random(seed), dict.fromkeys(range(60), 0)
    project.set(output=OUTPUT, sources=[{"path": "set.jsonl", "keep_columns": ["level"]}])
    for night in range(6):
        rows |= {chance.randrange(80): chance.randrange(3) for _ in range(chance.randrange(4))}
        rows.pop(chance.randrange(120), None)
        project.prompts(
            [{"id": n, "prompt": f"Say {n}" + " [empty]" * (n % 20 == 0), "level": level} for n, level in rows.items()]
        )
        project.set(validate={"checks": {"reasoning_empty": chance.choice(["keep", "quarantine"])}})
        project.set(output={"exports": chance.choice([[], ["specforge"]])}).run()
        assert_exports_match(project, tmp_path / str(night))
    assert not any(map(verify, all_versions(project.storage)))
    nightly, coverage = project.rows(), project.manifest.draft_vocab
    project.storage.delete(project.storage.list("work/counts"))
    project.set(output={"shard_mb": 1}).run()
    assert sorted(nightly, key=str) == sorted(project.rows(), key=str) and coverage == project.manifest.draft_vocab


def test_a_damaged_shard_is_not_taken_over(project):
    first = project.run()
    shard = Path(project.recipe.uri, first.folder, "data/train-00000.parquet")
    data = bytearray(shard.read_bytes())
    data[len(data) // 3] ^= 1
    shard.write_bytes(data)
    project.prompts(questions(6)).run()
    assert len(project.rows()) == 6


def test_a_publish_that_is_repeated_after_its_base_has_changed_mixes_no_files(project, monkeypatch):
    first = project.prompts(questions(60)).set(output=OUTPUT).run()
    run = project.prompts(questions(62)).planned()
    generate(run, 0)
    validate(run)
    with monkeypatch.context() as killed, pytest.raises(ZeroDivisionError):
        killed.setattr(writer.VersionWriter, "add_export_vocabularies", lambda *_: 1 / 0)
        publish(run)
    project.storage.delete(project.storage.list(f"{first.folder}/data"))
    publish(run)
    assert len(project.rows()) == 62
