"""What `tracemill run` shows while it works, on a terminal and in a log."""

import os
import pty
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

from tests.steps.generate.test_pieces import lengthy, long_prompts
from tests.support.project import TRACEMILL, cli, questions, wait_for
from tracemill.cli import live
from tracemill.dataset.runs import progress
from tracemill.dataset.runs.folder import RunFolder
from tracemill.steps.pipeline import run_recipe
from tracemill.steps.prepare import new_run_id
from tracemill.web.run_status import Progress, read_run_status

GENERATING = r"Generating: 2 of 4 done, [\d,]{3,} tokens, [\d,.]+ tokens/s"


def left_on_screen(output):
    """The lines that are not erased again. It knows the codes that move up a line, and that clear one."""
    lines = [""]
    for part in re.split(r"(\x1b\[[?\d;]*[A-Za-z]|\n)", output.replace("\r", "")):
        if part == "\n":
            lines.append("")
        elif part == "\x1b[2K":
            lines[-1] = ""
        elif part == "\x1b[1A":
            lines.pop()
        elif not part.startswith("\x1b"):
            lines[-1] += part
    return [line for line in lines if line]


def test_a_terminal_has_one_live_line_that_outlasts_a_warning_and_ends_with_ctrl_c(project_for):
    project, server = project_for("qwen3", respond=lengthy, seconds_per_token=0.02)
    project.prompts([*questions(2), *long_prompts(2, 3900, 2)]).set(server={"hang_timeout": 4})
    ours, theirs = pty.openpty()
    output = bytearray()

    def read_until(pattern):
        start = len(output)
        while not re.search(pattern, output[start:].decode(errors="replace")):
            output.extend(os.read(ours, 65536))

    env = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen([TRACEMILL, "run", project.path], stdout=theirs, stderr=theirs, env=env) as process:
        os.close(theirs)
        try:
            read_until(GENERATING)
            server.stop()
            server.start()
            read_until(rf"(?s)\x1b\[33m.*{GENERATING}")  # a warning is yellow
        finally:
            process.send_signal(signal.SIGINT)
            with suppress(OSError):  # the end of a terminal's output
                read_until("never")
            os.close(ours)
    shown = output.decode()
    screen = left_on_screen(shown)
    assert process.returncode == 1 and screen[-1].startswith("Stopped on request")
    assert all(re.match(r" \d:\d\d ", line) for line in screen[:-1]) and "Generating" not in "".join(screen)
    assert " left\x1b" not in shown and shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l")  # the cursor shows


def test_a_log_gets_the_runs_line_in_place_of_its_chunks(project_for, caplog, monkeypatch):
    monkeypatch.setattr(progress, "_LEAST_LOG_SECONDS", 0.01)
    monkeypatch.setattr(progress, "_MOST_LOG_SECONDS", 0.01)
    caplog.set_level("INFO")
    project, server = project_for("qwen3")
    gate = project.folder / "gate"
    gate.touch()
    server.b.gate_file = str(gate)
    project.prompts([*questions(2), *(f"[gated] {number}" for number in range(2))])
    folder = RunFolder(project.storage, new_run_id())
    with live.run_shown(folder), ThreadPoolExecutor(1) as pool:
        running = pool.submit(run_recipe, project.recipe, run_id=folder.id)
        try:
            wait_for(lambda: "Generating: 2 of 4 done, " in caplog.text)
        finally:
            gate.unlink()
        running.result()
    assert [line[:25] for line in caplog.messages if line.startswith("chunk 1")] == ["chunk 1 of 1: 4 of 4 done"]
    assert not progress.progress_log.disabled


def test_the_line_has_the_time_left_once_that_is_known(project):
    run = project.planned()
    status = read_run_status(run.folder, run.settings, over=False)
    status.sessions, status.tokens, status.tokens_per_second = ["one"], 1200, 40
    status.overall = Progress("All", total=8, done=3, seconds_left=900)
    assert live.progress_line(status) == "Generating: 3 of 8 done, 1,200 tokens, 40 tokens/s, about 15 min left"


def test_check_shows_a_prompt_once(project):
    assert cli("check", project.prompts(["Zebulon"]).path).count("Zebulon") == 1


def test_lines_of_progress_get_rarer(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    seldom = progress.Seldom()
    logged = []
    for clock.now in range(1200):
        if seldom.is_due():
            logged.append(clock.now)
    assert logged == [15, 30, 60, 120, 240, 480, 780, 1080]
