"""The commands as a user types them."""

import pytest

from tests.support.pages import printed
from tests.support.project import Project, cli, questions


def test_run_status_show_and_verify(project):
    assert "has not been run yet" in printed("status", project.path)
    assert "Published version" in cli("run", project.prompts([*questions(5), "[stray]"]).path)
    status = printed("status", project.path)
    assert "6 of 6 done; 1 of 1 chunk;" in status and "Outcome: published" in status
    shown = printed("show", project.recipe.uri, "--rows", "1")
    assert all(f"\n{title}\n" in shown for title in ("Prompt", "Reasoning", "Answer")) and "1 stray_marker" in shown
    assert "quarantined as stray_marker" in printed("show", project.recipe.uri, "--quarantined")
    assert "is sound" in printed("verify", project.recipe.uri)


def test_check_shows_what_a_run_would_do_and_changes_nothing(tmp_path, model):
    project = Project(tmp_path, model("qwen3.5")).launch(args={"tp_size": 2})
    project.run()
    before = project.storage.list("")
    said = cli("check", project.prompts([*questions(7), {"instruction": "Add"}, {}]).path)
    assert said.split("selected\n")[1].split()[:8] == ["set", "prompt,", "alpaca", "9", "0", "0", "1", "8"]
    assert "<|im_start|>assistant" in said and "<think>" in said and "Work left: 3 of 8 prompts" in said
    assert "sglang.launch_server" in said and "--tool-call-parser qwen3_coder --tp-size 2" in said
    assert project.storage.list("") == before and len(project.starts()) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "absent.yaml"], "Cannot read the recipe"),
        (["show", "nowhere"], "Nothing is published at nowhere"),
        (["verify", "gs://bucket"], "gs:// is not supported"),
        (["discard", "0123"], "knows no session 0123"),
        (["pull", "a", "b", "--export", "specforg"], "Did you mean specforge?"),
    ],
)
def test_a_wrong_call_exits_with_2_and_a_few_lines(tmp_path, arguments, message):
    said = cli(*arguments, status=2, cwd=tmp_path)
    assert message in said and len(said.splitlines()) <= 3


def test_storage_that_cannot_be_written_fails_first(project, server):
    (project.folder / "out").write_text("a file in the way")
    assert "Check that the folder is writable" in cli("run", project.path, status=1) and not server.preflights


def test_init_overwrites_nothing(tmp_path):
    assert cli("init", cwd=tmp_path).count("Wrote") == 3
    (tmp_path / "dags/recipes/starter.yaml").write_text("mine")
    assert cli("init", tmp_path / "dags").count("Kept your") == 3
    assert (tmp_path / "dags/recipes/starter.yaml").read_text() == "mine"
