"""The guide, followed from top to bottom with nothing in it changed."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tests.docs.manual import blocks_on, tracemill_arguments
from tests.support.drafters import scripted_drafter
from tests.support.project import ROOT
from tracemill.cli import app

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def empty_folder(tmp_path, model, s3, monkeypatch):
    """Where the guide's model is a small stand-in, SGLang is the scripted server, and the bucket is on loopback."""
    folder = tmp_path / "work"
    shutil.copytree(model("qwen3"), folder / MODEL)  # a folder beside the recipe goes before the Hub
    script = tmp_path / "script.json"
    script.write_text(json.dumps({"ledger_file": str(tmp_path / "ledger")}))
    python = tmp_path / "python"
    search_path = f"{ROOT / 'tests/support/fake_sglang'}:{ROOT}"
    command = shlex.join(["env", f"PYTHONPATH={search_path}", f"SCRIPTED={script}", sys.executable])
    python.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    python.chmod(0o755)
    monkeypatch.setenv("TRACEMILL_SGLANG_PYTHON", str(python))
    monkeypatch.chdir(folder)
    return folder


def run_line(line):
    """What a shell line prints. tracemill runs in this process, which saves its imports at each step."""
    arguments = tracemill_arguments(line)
    if arguments is None:
        return subprocess.run(line, shell=True, check=True, capture_output=True, text=True).stdout
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def table_rows(text):
    """The rows of counts for the guide's source, which don't depend on the model."""
    rows = [line.split() for line in text.splitlines()]
    return [row for row in rows if row[:1] == ["prompts"] and row[-1].isdigit()]


@pytest.mark.slow
def test_the_guide_leads_from_prompts_to_the_bucket_and_a_served_drafter(empty_folder, tmp_path):
    printed = ""
    for block in blocks_on("docs/guide.md"):
        if block.file:
            Path(block.file).write_text(block.text)
        elif block.text.startswith("tracemill evaluate"):  # in place of the training, and of a validation split
            scripted_drafter(Path("output/checkpoints/checkpoint_best"), empty_folder / MODEL)
            with Path("prompts.jsonl").open("a") as prompts:
                print(json.dumps({"id": "new", "prompt": "Where is Oslo?"}), file=prompts)
            ledger = (tmp_path / "ledger").read_text()
            assert "Acceptance length" in run_line(f"{block.text.strip()} --seconds 0")
        elif block.language == "sh":
            printed = "".join(map(run_line, block.command_lines()))
        elif block.language == "text":
            assert all(row in table_rows(printed) for row in table_rows(block.text)), printed

    replies = [json.loads(line) for line in ledger.splitlines()]
    rows = [json.loads(line) for line in (empty_folder / "traces/train/rows.jsonl").read_text().splitlines()]
    assert len(rows) == 6
    # Each reply was generated once, although the guide has a trial and two runs.
    assert sorted(row["input_ids"] for row in rows) == sorted(reply["prompt"] + reply["output"] for reply in replies)
    assert (empty_folder / "served/model.safetensors").exists()
    assert "No server is running" in run_line("tracemill server status")
