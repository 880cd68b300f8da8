"""The exports, and the commands that `pull` prints, given to the real speculators, SpecForge and TRL."""

import json

import pytest

from tests.support.project import questions
from tracemill import pull

pytestmark = pytest.mark.slow


@pytest.fixture
def project(project_for):
    project, _ = project_for("plain", thinks=False)
    merging = {"messages": [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]}
    return project.prompts([*questions(20), merging, "Past the trainers' default lengths: " + "z" * 2500])


def pairs(rows):
    return sorted([row["input_ids"], row["loss_mask"]] for row in rows)


@pytest.mark.parametrize("name", ["speculators", "specforge"])
def test_the_trainer_reads_the_same_ids_masks_splits_and_vocabulary(project, trainers, tmp_path, name):
    project.set(output={"exports": [name], "draft_vocab_size": 18, "validation_share": 0.2}).run()
    training = trainers.prepare(pull(project.recipe.uri, tmp_path / "in", name).script)
    loaded = trainers.script("load.py", *training)

    assert sorted(loaded["rows"]["train"]) == pairs(project.rows("data/train"))
    if name == "speculators":
        assert sorted(loaded["rows"]["validation"]) == pairs(project.rows("data/validation")) != []
    vocabulary = json.loads(project.storage.get(f"versions/{project.manifest.version}/draft_vocab.json"))
    assert [offset + n for n, offset in enumerate(loaded["d2t"])] == vocabulary["ids"]
    assert loaded["t2d"] == [id_ in vocabulary["ids"] for id_ in range(project.manifest.model["vocab_size"])]


def test_trl_trains_on_exactly_the_generated_ids(project, trainers, tmp_path):
    project.set(output={"exports": ["sft"]}).run()
    pull(project.recipe.uri, tmp_path / "in", "sft")
    trained = trainers.script("sft.py", project.recipe.model.path, tmp_path / "in/train.jsonl")

    assert sorted(trained["rows"]) == pairs(project.rows())
    assert trained["losses"][-1] < trained["losses"][0] - 0.5
