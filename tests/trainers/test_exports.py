import dataclasses
import json
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from tests.support.models import with_layers
from tests.support.project import ROOT, cli, questions
from tracemill import pull
from tracemill.dataset.versions.reader import open_version
from tracemill.errors import FatalError, UsageError

ALL = ["specforge", "speculators", "sft", "messages"]


def lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def exports(project):
    return Path(project.recipe.uri, "versions", project.manifest.version, "exports")


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def draft_ids(project):
    (d2t,) = exports(project).glob("speculators/d2t-*.npy")
    return (np.load(d2t) + np.arange(len(np.load(d2t)))).tolist()


def test_exports_hold_the_shards_ids_and_masks_by_split(project):
    project.prompts(questions(30)).set(output={"exports": ALL, "validation_share": 0.2, "shard_mb": 0.01}).run()

    def joined(pattern):
        return [row for part in sorted(exports(project).glob(pattern)) for row in lines(part)]

    for split in ("train", "validation"):
        fields = ("id", "source", "input_ids", "loss_mask")
        rows = [{key: row[key] for key in fields} for row in project.rows(f"data/{split}")]
        assert joined(f"specforge/{split}*.jsonl") == joined(f"speculators/{split}/rows*.jsonl") == rows
        for row, labelled in zip(project.rows(f"data/{split}"), joined(f"sft/{split}*.jsonl"), strict=True):
            ids, given = row["input_ids"], row["prompt_tokens"]
            labels = [-100] * given + ids[given:]
            tokens = {"input_ids": ids, "labels": labels, "attention_mask": [1] * len(ids)}
            assert labelled == {"id": row["id"], "source": "set", **tokens}


def test_the_messages_export_marks_which_turns_are_the_models(project):
    said = [("user", "One"), ("assistant", "The source's"), ("user", "Two")]
    project.prompts([{"messages": [{"role": role, "content": text} for role, text in said]}])
    project.set(sources=[{"path": "set.jsonl", "turns": "last"}], output={"exports": ["messages"]}).run()
    (row,), (exported,) = project.rows(), lines(exports(project) / "messages/train.jsonl")
    assert (exported["id"], exported["source"]) == (row["id"], "set")
    assert exported["messages"][1:] == [
        {"role": "assistant", "content": "The source's", "weight": 0},
        {"role": "user", "content": "Two"},
        {"role": "assistant", "content": row["content"], "reasoning_content": row["reasoning"], "weight": 1},
    ]


@pytest.mark.parametrize("size", [10, 200])
def test_the_draft_vocabulary_is_counted_on_the_training_split(project, size):
    project.prompts(questions(30)).set(output={"exports": ALL, "validation_share": 0.3, "draft_vocab_size": size}).run()
    counts = Counter(id_ for row in project.rows("data/train") for id_ in row["input_ids"][row["prompt_tokens"] :])
    target_size = project.manifest.model["vocab_size"]
    expected = sorted(sorted(range(target_size), key=lambda id_: (-counts[id_], id_))[:size])
    t2d = np.load(exports(project) / f"speculators/t2d-{size}.npy")
    assert draft_ids(project) == expected == np.flatnonzero(t2d).tolist() and len(t2d) == target_size
    assert project.manifest.draft_vocab.coverage == pytest.approx(sum(counts[n] for n in expected) / counts.total())


def test_the_draft_vocabulary_stays_fixed_until_the_recipe_asks_for_a_new_one(project, server, caplog):
    first = project.set(output={"exports": ["speculators"], "draft_vocab_size": 20}).run()
    fixed = draft_ids(project)
    server.b.respond = lambda _: "<think>XYZZY QUUX</think>WXW"
    project.prompts(questions(50)).run()
    assert draft_ids(project) == fixed and project.manifest.draft_vocab.counted_on == first.version
    assert "raise output.draft_vocab_revision" in caplog.text
    server.stop()
    project.set(output={"draft_vocab_revision": 1}).run()
    assert draft_ids(project) != fixed
    with pytest.raises(UsageError, match="draft_vocab_size is larger"):
        project.set(output={"draft_vocab_size": 32000}).run()


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL)
def test_pull_builds_what_it_would_have_downloaded(project, s3, tmp_path, name):
    project.set(output={"uri": s3.uri}).run()
    built = pull(project.recipe.uri, tmp_path / "built", name)
    project.set(output={"exports": [name]}).run()
    downloaded = pull(project.recipe.uri, tmp_path / "downloaded", name)
    assert contents(tmp_path / "built") == contents(tmp_path / "downloaded") != {}
    assert built.rows == downloaded.rows == 5


def test_pull_since_gives_new_rows_and_new_samples_and_prints_the_command(project, tmp_path):
    first = project.run().version
    second = project.prompts([*questions(6), "[long]"]).run().version
    said = cli("pull", project.recipe.uri, tmp_path / "it's new", "--export", "specforge", "--since", first)
    rows = lines(tmp_path / "it's new/train.jsonl")
    assert len(rows) == 2 and f"data.max_length={max(len(row['input_ids']) for row in rows)}" in said
    assert f"""'data.prompts_path={tmp_path}/it'"'"'s new/train.jsonl'""" in said
    assert pull(project.recipe.uri, tmp_path / "none", "messages", since=second).rows == 0
    project.set(refresh="all").run()
    fresh = pull(project.recipe.uri, tmp_path / "fresh", "messages", since=second)
    assert fresh.rows == 7 and fresh.removed == sorted(row["id"] for row in project.rows())


def test_pull_since_names_the_rows_that_are_gone(project, tmp_path):
    first, before = project.run().version, {row["id"] for row in project.rows()}
    project.prompts(questions(4)).run()
    said = cli("pull", project.recipe.uri, tmp_path / "less", "--export", "specforge", "--since", first)
    assert "1 earlier row is gone" in said and "To train" not in said
    assert {*(tmp_path / "less/removed.txt").read_text().split()} == before - {row["id"] for row in project.rows()}


@pytest.mark.parametrize("file", ["exports/specforge/train.jsonl", "data/train-00000.parquet"])
def test_pull_leaves_nothing_of_a_damaged_version_and_overwrites_nothing(project, tmp_path, file):
    project.set(output={"exports": ["specforge"] if "exports" in file else []}).run()
    with pytest.raises(UsageError, match="is not empty"):
        pull(project.recipe.uri, tmp_path, "specforge")
    with (exports(project).parent / file).open("ab") as damaged:
        damaged.write(b" ")
    with pytest.raises(FatalError, match="does not match its checksum"):
        pull(project.recipe.uri, tmp_path / "into/copy", "specforge")
    assert not list((tmp_path / "into").iterdir())


def test_pulling_into_an_empty_folder_keeps_that_folder(project, tmp_path):
    project.run()
    (tmp_path / "volume").mkdir()
    (tmp_path / "link").symlink_to("volume")
    pull(project.recipe.uri, tmp_path / "link", "specforge")
    assert sorted(path.name for path in (tmp_path / "volume").iterdir()) == ["train.jsonl", "vocab_mapping.pt"]


@pytest.mark.parametrize(
    ("name", "index", "keys"),
    [
        ("qwen3", ["model.embed_tokens.weight", "lm_head.weight"], []),
        ("kimi-k2.5", [], ["language_model.model.embed_tokens.weight", "language_model.lm_head.weight"]),
        ("deepseek-v4", [], ["embed.weight", "head.weight"]),
        (
            "qwen3.5",
            ["model.language_model.embed_tokens.weight", "model.visual.pos_embed.weight", "lm_head.weight"],
            ["model.language_model.embed_tokens.weight", "lm_head.weight"],
        ),
    ],
)
def test_specforge_is_told_where_the_embedding_and_the_head_are(project_for, model, tmp_path, name, index, keys):
    folder = shutil.copytree(model(name), tmp_path / "model")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(index, "")}))
    project, _ = project_for(folder)
    project.set(output={"exports": ["specforge"]}).run()
    script = pull(project.recipe.uri, tmp_path / "in", "specforge").script
    assert re.findall(r"model\.(?:embedding|lm_head)_key=(\S+)", script) == keys


def test_the_hidden_state_server_takes_as_many_gpus_as_generated_the_replies(project, serve, tmp_path):
    server = serve(with_layers(project.recipe.model.path, tmp_path / "copy", 12), flags={"tp_size": 8, "pp_size": 2})
    project.set(model={"path": server.b.model}).attach(server).run()
    pulled = pull(project.recipe.uri, tmp_path / "in", "speculators")
    assert "--tensor-parallel-size 8 --pipeline-parallel-size 2" in " ".join(pulled.server) and pulled.server_gpus == 16


@pytest.mark.parametrize(
    ("flags", "gb", "dtype", "gpus"),
    [
        (None, {"model": 16.4}, "bfloat16", 1),
        (None, {"model": 141}, None, 4),
        (None, {"model-1": 300, "model-2": 295}, "bfloat16", 16),
        (None, {"model": 47, "consolidated": 47}, "bfloat16", 1),
        (None, {"consolidated": 94}, None, 2),
        (None, {"model": 128}, "float32", 1),
        ({"tool_call_parser": "qwen"}, {"model": 141}, None, 4),
        ({"tp_size": 1, "device": "cpu"}, {"model": 141}, None, 4),
        ({"tp_size": 8, "device": "cuda"}, {"model": 595}, None, 8),
    ],
)
def test_unless_a_gpu_server_has_told_its_size_the_weights_give_it(flags, gb, dtype, gpus):
    released = open_version(str(ROOT / "tests/data/format-1/out/sample")).manifest
    model = released.model | {"weights": [{"name": name, "size": int(size * 1e9)} for name, size in gb.items()]}
    servers = [replace(each, server=dataclasses.replace(each.server, flags=flags)) for each in released.servers]
    manifest = replace(released, model=model | ({"stored_dtype": dtype} if dtype else {}), servers=servers)
    assert manifest.training("in", manifest.splits).tp_size == gpus


@pytest.mark.parametrize(("drafter", "layers"), [("dflash", [2, 6, 9, 12]), ("mtp", [12])])
def test_the_drafters_type_sets_the_trainers_and_the_servers_command(project, server, tmp_path, drafter, layers):
    model = with_layers(server.b.model, tmp_path / "copy" / Path(server.b.model).name, 12)
    project.set(model={"path": str(model)}).run()
    said = cli("pull", project.recipe.uri, tmp_path / "in", "--export", "speculators", "--drafter", drafter)
    assert f"vllm serve {model} " in said and f'"eagle_aux_hidden_state_layer_ids": {layers}' in said
    assert f"--speculator-type {drafter} " in said and ("--d2t-path" in said) == (drafter != "mtp")


@pytest.mark.parametrize(
    ("options", "checkpoint"),
    [
        (["speculators"], "output/checkpoints/checkpoint_best"),
        (["speculators", "--drafter", "dspark"], "output/checkpoints/checkpoint_best"),
        (["specforge"], "output/drafter"),
    ],
)
def test_pull_ends_with_the_command_that_evaluates_the_drafter(project, tmp_path, options, checkpoint):
    project.run()
    said = cli("pull", project.recipe.uri, tmp_path / "in", "--export", *options)
    assert said.splitlines()[-1] == f"tracemill evaluate RECIPE --drafter {checkpoint}"
    assert ("specforge export --to sglang" in said) == (options == ["specforge"])


@pytest.mark.parametrize(
    ("name", "drafter", "reason"),
    [("qwen3", "dflash", "can't load speculators' dflash"), ("deepseek-v4", "eagle3", "the family deepseek-v4")],
)
def test_pull_says_when_sglang_could_not_serve_the_drafter(project_for, tmp_path, name, drafter, reason):
    project, _ = project_for(name)
    project.run()
    said = cli("pull", project.recipe.uri, tmp_path / "in", "--export", "speculators", "--drafter", drafter)
    assert reason in said.splitlines()[-1] and "tracemill evaluate RECIPE" not in said
