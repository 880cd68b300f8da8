"""What a killed process leaves behind is removed, and what a living one uses is not."""

import subprocess
import sys
import tempfile

import pytest

from tracemill import pull

HOLD_SCRATCH = """
import sys
from pathlib import Path
from tracemill import scratch
dataset, pulled = map(Path, sys.argv[1:])
with scratch.file_in(dataset) as file, scratch.folder() as folder, scratch.folder(pulled):
    file.write(b"half")
    file.flush()
    print(file.name, folder, flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return folder


def test_the_next_run_removes_what_a_killed_one_left(project, temporary, tmp_path):
    project.run()
    (temporary / "tracemill-checkout").mkdir()
    (pulled := tmp_path / "pulled").mkdir()
    work = project.storage.root / "work"
    command = [sys.executable, "-c", HOLD_SCRATCH, work, pulled]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        project.run()
        assert len(list(work.glob(".*.tmp"))) == len(list(temporary.glob("tracemill-scratch-*"))) == 1
        other.kill()
    project.run()
    assert not list(work.glob(".*.tmp")) and [path.name for path in temporary.iterdir()] == ["tracemill-checkout"]
    assert pull(project.recipe.uri, pulled, "messages").rows == 5
    assert [path.name for path in pulled.iterdir()] == ["train.jsonl"]
