"""The manual's examples load, parse or run."""

import json
import os
import runpy
import subprocess
import sys
from unittest.mock import patch

import pytest
import typer.main
import yaml

from tests.docs.manual import PAGES, block_with, blocks_in, blocks_on, code_spans, tracemill_arguments
from tests.support.project import last_user_turn
from tracemill.cli import app
from tracemill.quality.checks import CHECKS
from tracemill.recipe import load_recipe

REQUIRED_KEYS = {
    "name": "example",
    "model": {"path": "Qwen/Qwen3-8B"},
    "sources": [{"path": "prompts.jsonl"}],
    "output": {"uri": "out"},
}
# This block is only compiled. It needs torch, which only the trainers' own environment has, and it downloads a model.
# tests/trainers makes the same calls on a tiny model.
NEEDS_TORCH = block_with("docs/training.md", "python", "SFTTrainer")


def find_command(arguments):
    """The command that the arguments name, and the arguments that are left for it."""
    command = typer.main.get_command(app)
    while arguments and hasattr(command, "commands") and not arguments[0].startswith("-"):
        assert arguments[0] in command.commands, f"there is no command {arguments[0]}"
        command, arguments = command.commands[arguments[0]], arguments[1:]
    return command, arguments


@pytest.mark.parametrize("page", PAGES)
def test_every_block_names_a_language_that_these_tests_know(page):
    assert {block.language for block in blocks_on(page)} <= {"yaml", "python", "sh", "json", "jsonl", "text"}


@pytest.mark.parametrize("block", blocks_in("yaml"), ids=str)
def test_a_yaml_block_is_a_recipe_or_a_part_of_one(block, tmp_path):
    content = yaml.safe_load(block.text)
    recipe = REQUIRED_KEYS | content
    recipe["model"] = REQUIRED_KEYS["model"] | recipe["model"]
    recipe["output"] = REQUIRED_KEYS["output"] | recipe["output"]
    path = tmp_path / "recipe.yaml"
    is_whole = "name" in content
    path.write_text(block.text if is_whole else yaml.safe_dump(recipe))

    assert load_recipe(path).name == recipe["name"]


@pytest.mark.parametrize("block", blocks_in("json"), ids=str)
def test_a_json_block_parses(block):
    assert json.loads(block.text)


# The blocks of docs/python.md need a server, and tests/cli/test_python.py runs them.
@pytest.mark.parametrize("block", [block for block in blocks_in("python") if block.page != "docs/python.md"], ids=str)
def test_a_python_block_runs(block, tmp_path):
    script = tmp_path / "example.py"
    script.write_text(block.text)
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes/example.yaml").write_text(yaml.safe_dump(REQUIRED_KEYS))
    only_compile = ["-m", "py_compile"] if block == NEEDS_TORCH else []
    env = os.environ | {"AIRFLOW_HOME": str(tmp_path / "airflow")}

    result = subprocess.run([sys.executable, *only_compile, script], env=env, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("block", [block for block in blocks_in("sh") if "tracemill " in block.text], ids=str)
def test_the_cli_parses_each_command_line(block, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my-project/dags").mkdir(parents=True)  # `up --dags` requires that its folder exists

    for arguments in filter(None, map(tracemill_arguments, block.command_lines())):
        command, rest = find_command(arguments)
        assert command.make_context(command.name, list(rest)).args == []


@pytest.mark.parametrize("page", PAGES)
def test_a_command_in_a_sentence_exists_and_has_those_options(page):
    """A sentence may leave out the command's arguments, so it can't be parsed whole."""
    for arguments in filter(None, map(tracemill_arguments, code_spans(page))):
        command, rest = find_command(arguments)
        known = {option for parameter in command.params for option in parameter.opts} | {"--help"}
        assert {word for word in rest if word.startswith("--")} <= known, arguments


def test_the_example_check_and_the_example_grader_work_in_a_run(project_for):
    replies = {"Peru": "I can't say.", "Norway": "Oslo.", "Kenya": "Mombasa."}

    def respond(prompt):
        for country, reply in replies.items():
            if country in prompt:
                return f"<think>\nLet me think.\n</think>\n\n{reply}"
        return None

    project, _ = project_for("qwen3", respond=respond)
    for page, file, function in (("quality", "checks.py", "refuses"), ("grading", "graders.py", "names_the_capital")):
        (project.folder / file).write_text(block_with(f"docs/{page}.md", "python", function).text)
        project.set(**yaml.safe_load(block_with(f"docs/{page}.md", "yaml", function).text))
    capitals = {"Peru": "Lima", "Norway": "Oslo", "Kenya": "Nairobi"}
    project.prompts([{"prompt": country, "capital": city} for country, city in capitals.items()], "geography.jsonl")

    project.set(validate={"max_quarantined": 0.5}).run()

    assert project.reasons() == {"Peru": ["refusal"]}
    assert {last_user_turn(row): row["score"] for row in project.rows()} == {"Norway": 1, "Kenya": 0}


def test_the_architectures_example_adds_a_check_that_a_recipe_can_name(project):
    script = project.folder / "example.py"
    script.write_text(block_with("docs/architecture.md", "python", "Check(").text)
    built_in = set(CHECKS)

    with patch.dict(CHECKS):
        runpy.run_path(str(script))
        (added,) = set(CHECKS) - built_in
        project.set(validate={"checks": {added: "fail"}}).run()

    assert len(project.rows()) == 5
