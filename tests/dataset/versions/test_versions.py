import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.pages import link_named, listed, page
from tests.support.project import cli, not_in_ci, questions
from tracemill.steps.finish import announcement
from tracemill.steps.generate import generate
from tracemill.steps.pipeline import conclude
from tracemill.steps.plan import plan
from tracemill.steps.prepare import prepare
from tracemill.steps.publish import publish
from tracemill.steps.run import current_run
from tracemill.steps.stage import stage
from tracemill.steps.validate import validate


def folder(project):
    return Path(project.recipe.uri, "versions", project.manifest.version)


def chats(count):
    turns = ("user", "assistant", "user")
    return [{"messages": [{"role": role, "content": question} for role in turns]} for question in questions(count)]


def test_the_layout_and_schema(project):
    project.run()
    assert sorted(str(path.relative_to(folder(project))) for path in folder(project).rglob("*.*")) == [
        *("README.md", "data/train-00000.parquet", "draft_vocab.json", "manifest.json"),
        *("quarantine/part-00000.parquet", "rejected/part-00000.parquet", "report.html"),
    ]
    shard = pq.ParquetFile(folder(project) / "data/train-00000.parquet")
    types = {field.name: field.type for field in shard.schema_arrow}
    assert [name for name, kind in types.items() if kind == pa.int32()] == [
        *("turn", "sample", "prompt_tokens", "output_tokens", "reasoning_tokens")
    ]
    assert (types["input_ids"].value_type, types["loss_mask"].value_type) == (pa.int32(), pa.int8())
    assert types["messages"].value_type.names == ["role", "content", "reasoning_content", "tool_calls", "tool_call_id"]
    assert shard.metadata.row_group(0).column(0).compression == "ZSTD"


def test_shards_are_bounded_and_shuffled_across_sources_whatever_the_chunking(project, server):
    project.prompts(questions(150)).prompts(questions(150, "[long]"), "other.jsonl")
    project.set(sources=[{"path": "set.jsonl"}, {"path": "other.jsonl"}], generate={"chunk_size": 70}).run()
    order = [row["id"] for row in project.rows()]
    assert 15 < sum(row["source"] == "set" for row in project.rows()[:50]) < 35
    server.stop()
    project.set(output={"shard_mb": 0.03}, sources=[{"path": "other.jsonl"}, {"path": "set.jsonl"}]).run()
    shards = [file for file in project.manifest.files if file.path.startswith("data/")]
    assert len(shards) > 5 and max(file.bytes for file in shards) <= 0.03 * 2**20
    assert [row["id"] for row in project.rows()] == order


def test_the_validation_split_keeps_conversations_whole_and_is_stable(project):
    def held_out():
        sides = [{row["conversation_id"] for row in project.rows(f"data/{side}")} for side in ("train", "validation")]
        assert not sides[0] & sides[1]
        return sides

    project.prompts(chats(60)).set(output={"validation_share": 0.25}).run()
    train, validation = held_out()
    assert 7 < len(validation) < 25 and project.manifest.splits["validation"] == 2 * len(validation)
    project.prompts(chats(90)).set(sampling={"seed": 5}).run()
    assert train < held_out()[0] and validation < held_out()[1]


def test_datasets_pandas_and_duckdb_read_a_version_directly(project, tmp_path):
    project.prompts(questions(40)).set(output={"validation_share": 0.2, "exports": ["messages", "specforge"]}).run()
    tokens = project.manifest.statistics.output_tokens
    assert pd.read_parquet(folder(project) / "data")["loss_mask"].map(sum).map(int).sum() == tokens
    assert duckdb.sql(f"select sum(output_tokens) from '{folder(project)}/data/*.parquet'").fetchall() == [(tokens,)]
    from_the_card = (folder(project) / "README.md").read_text().split("```python")[1].split("```")[0]
    script = f"{from_the_card}\nprint(len(rows), load_dataset({str(folder(project))!r}).num_rows)"
    env = os.environ | {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "1"}
    loaded = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, check=True)
    assert loaded.stdout.strip() == f"{project.manifest.splits['train']} {project.manifest.splits}"


def test_text_stays_text_in_the_report_and_the_terminal(project, server):
    hostile = "<script>alert(1)</script> [red]x[/red] \x1b[2J {{ 7 * 7 }}"
    server.b.respond = lambda text: f"<think>{hostile}</think>{hostile}" if "alert" in text else None
    project.prompts([hostile]).run()
    report = (folder(project) / "report.html").read_text()
    assert "<script>alert" not in report and report.count("&lt;script&gt;alert(1)") >= 3
    shown = cli("show", project.recipe.uri)
    assert shown.count("[red]x[/red] \\x1b[2J {{ 7 * 7 }}") == 3 and "\x1b" not in shown


@pytest.mark.parametrize("place", [pytest.param("folder", marks=pytest.mark.slow), not_in_ci("s3")])
def test_racing_runs_lose_no_version_and_never_move_latest_back(project, request, place):
    if place == "s3":
        project.set(output={"uri": request.getfixturevalue("s3").uri})
    runs = [project.prompts(questions(count)).planned() for count in range(1, 6)]
    for run in runs:
        generate(run, 0)
        validate(run)
    with ThreadPoolExecutor(4) as pool:
        outcomes = list(pool.map(publish, runs[1:]))
    assert not publish(runs[0]).moved_latest and project.manifest.version == outcomes[-1].version
    assert sum(key.endswith("manifest.json") for key in project.storage.list("versions")) == 5


def flip_a_byte(version):
    shard = version / "data/train-00000.parquet"
    data = bytearray(shard.read_bytes())
    data[len(data) // 2] ^= 1
    shard.write_bytes(data)


def edit_manifest(version, change):
    manifest = json.loads((version / "manifest.json").read_text())
    change(manifest)
    (version / "manifest.json").write_text(json.dumps(manifest))


def shift_the_mask_and_fix_the_checksum(version):
    shard = version / "data/train-00000.parquet"
    table = pq.read_table(shard)
    rows = [row | {"loss_mask": [*row["loss_mask"][1:], 0]} for row in table.to_pylist()]
    pq.write_table(pa.Table.from_pylist(rows, table.schema), shard)
    sealed = {"bytes": shard.stat().st_size, "sha256": hashlib.sha256(shard.read_bytes()).hexdigest()}
    edit_manifest(version, lambda manifest: manifest["files"][0].update(sealed))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_a_byte, "data/train-00000.parquet does not match its checksum"),
        (lambda version: (version / "data/train-00000.parquet").unlink(), "data/train-00000.parquet is missing"),
        (lambda version: (version / "data/train-9.parquet").touch(), "data/train-9.parquet is not in the manifest"),
        (lambda version: edit_manifest(version, lambda m: m["counts"].update(published=6)), "data/ holds 5 rows"),
        (lambda version: edit_manifest(version, lambda m: m["counts"].update(read=6)), "counts.read is not"),
        (shift_the_mask_and_fix_the_checksum, "in 5 rows, the mask doesn't run from a prompt to generated ids"),
    ],
)
def test_verify_catches(project, damage, message):
    project.run()
    damage(folder(project))
    assert message in cli("verify", project.recipe.uri, status=1)


@pytest.mark.parametrize("damage", [Path.unlink, lambda shard: shard.write_bytes(shard.read_bytes()[:-9])])
def test_a_latest_version_that_has_lost_a_file_is_rebuilt_without_a_server(project, server, damage):
    first, rows = project.run(), project.rows()
    server.stop()
    damage(next(Path(project.recipe.uri, first.folder, "data").iterdir()))
    assert project.run().kind == "published" and project.rows() == rows
    assert project.run().kind == "unchanged"


def test_verify_says_how_to_mend_a_flipped_bit_and_that_works(project, server):
    first, rows = project.run(), project.rows()
    shard = next(Path(project.recipe.uri, first.folder, "data").iterdir())
    shard.write_bytes(shard.read_bytes()[:-1] + b"!")
    assert "delete a damaged file and run its recipe again" in cli("verify", project.recipe.uri, status=1)
    shard.unlink()
    project.run()
    assert project.rows() == rows and len(server.requests) == 5


def test_new_bad_rows_are_counted_though_they_change_no_version(project, server):
    assert not project.run().note and not project.run().note
    said = cli("run", project.prompts([*questions(5), {"prompt": ""}]).path)
    assert said.rstrip().endswith("This run's differ: 6 read, 1 rejected.")
    shown = page(project.storage, view="run", run=current_run(project.storage, None).id)
    (rejected,) = listed(project.storage, **link_named(shown, "Rejected"))
    assert rejected["row"] == "set: set.jsonl, line 6"


def test_new_rows_beyond_a_limit_are_not_called_filtered(project):
    project.set(sources=[{"path": "set.jsonl", "limit": 4}]).run()
    assert project.prompts(questions(6)).run().note.endswith("This run's differ: 6 read, 2 not taken.")


def test_news_of_a_version_is_offered_until_it_has_been_delivered(project):
    def dag_run():
        run = prepare(project.recipe, announces=True)
        stage(run, "set")
        for chunk in plan(run).chunks:
            generate(run, chunk.index)
        return run, conclude(run)

    killed, outcome = dag_run()
    assert announcement(killed, outcome).extra == announcement(killed, outcome).extra  # as for a retry of the task
    news = announcement(*dag_run())
    assert news.extra["version"] == outcome.version
    news.delivered()
    assert announcement(killed, outcome) is None and announcement(*dag_run()) is None
    project.prompts(questions(6)).run()
    assert announcement(*dag_run()) is None
