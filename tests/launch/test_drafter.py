"""Generating with server.launch.drafter."""

import json
import os
from pathlib import Path

import pytest

from tests.support.drafters import scripted_drafter
from tests.support.project import Project, cli, questions
from tracemill.errors import FatalError, TracemillError, UsageError
from tracemill.steps.serve import start_server


@pytest.fixture
def project(tmp_path, model):
    scripted_drafter(tmp_path / "drafters/v1", model("qwen3"), megabytes=2.5)
    return Project(tmp_path, model("qwen3")).launch(drafter="./drafters/v1")


def flag(start, name):
    return start["argv"][start["argv"].index(name) + 1]


def test_a_drafter_is_copied_to_the_host_and_changes_no_key(project):
    project.set(server={"launch": {"drafter": None}}).run()
    before = project.rows()
    assert project.set(server={"launch": {"drafter": "./drafters/v1"}}).run().kind == "unchanged"
    project.prompts(questions(7)).run()

    plain, speculating = project.starts()
    assert "--speculative-algorithm" not in plain["argv"]
    names = ("speculative-algorithm", "speculative-num-steps", "speculative-eagle-topk", "max-running-requests")
    assert [flag(speculating, f"--{name}") for name in names] == ["STANDALONE", "3", "1", "128"]
    copy = Path(flag(speculating, "--speculative-draft-model-path"))
    originals = (project.folder / "drafters/v1").iterdir()
    assert {file.name: file.read_bytes() for file in copy.iterdir()} == {f.name: f.read_bytes() for f in originals}
    project.assert_matches(project.ledger(), 7)
    assert all(row in project.rows() for row in before)
    assert project.manifest.model["drafter"]["path"] == str(project.folder / "drafters/v1")


def test_a_launched_server_that_verifies_greedily_is_refused(project, model):
    scripted_drafter(project.folder / "drafters/v1", model("qwen3"), greedy=1)
    with pytest.raises(FatalError, match="speculates without sampling"):
        project.run()
    assert not project.ledger()


def test_a_run_keeps_its_drafter_when_the_link_moves_and_refuses_one_that_is_written_over(project, model):
    current = project.folder / "drafters/current"
    current.symlink_to("v1")
    project.set(server={"launch": {"drafter": "./drafters/current"}})
    run, first = project.planned(), project.head().identity
    current.unlink()
    current.symlink_to(scripted_drafter(project.folder / "drafters/v2", model("qwen3"), 0.9))
    assert project.head().identity != first
    scripted_drafter(project.folder / "drafters/v1", model("qwen3"), 0.1)
    with pytest.raises(TracemillError, match="drafters/v1 has changed since this run began"):
        start_server(run)
    assert not project.starts()


def test_check_shows_the_drafter_and_the_recipes_own_number_of_steps(project):
    said = cli("check", project.set(server={"launch": {"args": {"speculative_num_steps": 5}}}).path)
    assert f"Drafter:  {project.folder}/drafters/v1 (STANDALONE" in said
    assert "From the drafter: --speculative-algorithm STANDALONE" in said
    assert "--speculative-eagle-topk 1 --speculative-num-draft-tokens 6" in said


def test_a_drafter_with_the_targets_config_takes_the_cache_of_its_own_layer_alone(project):
    config = project.folder / "drafters/v1/config.json"
    next_n = {"architectures": ["DeepseekV3ForCausalLMNextN"], "num_hidden_layers": 61, "num_nextn_predict_layers": 1}
    config.write_text(json.dumps(json.loads(config.read_text()) | next_n))
    assert project.launch_plan()[0].size.drafter_token_bytes(tp=1) == 2 * 1024 * 2  # keys and values, in 16 bits


def test_mistakes_are_refused_before_a_server_starts(project):
    with pytest.raises(UsageError, match="can't speculate with min_p"):
        project.set(sampling={"min_p": 0.05}).run()
    with pytest.raises(UsageError, match="drafters/v9 does not exist here"):
        project.set(server={"launch": {"drafter": "./drafters/v9"}}).run()
    with pytest.raises(UsageError, match="speculative_algorithm follows from drafter"):
        project.set(server={"launch": {"args": {"speculative-algorithm": "EAGLE"}}}).run()
    assert not project.starts()


def test_copies_that_nobody_has_used_for_a_month_are_removed(project, own_home):
    old, recent = (own_home / "models/drafters" / name for name in ("old", "recent"))
    for folder in (old, recent):
        folder.mkdir(parents=True)
    os.utime(old, (0, 0))
    project.head()
    assert recent.exists() and not old.exists()


def test_convert_writes_the_folder_and_the_flags_for_a_server_of_ones_own(project):
    config = project.folder / "drafters/v1/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 2048}))
    command = ("convert", project.path, "served", "--drafter", "drafters/v1")
    said = cli(*command, cwd=project.folder)
    assert f"--speculative-draft-model-path {project.folder}/served --speculative-algorithm STANDALONE" in said
    assert json.loads((project.folder / "served/config.json").read_text())["max_position_embeddings"] == 32768
    assert (project.folder / "served/model.safetensors").read_bytes() == config.with_name(
        "model.safetensors"
    ).read_bytes()
    assert "is not empty" in cli(*command, cwd=project.folder, status=2)
