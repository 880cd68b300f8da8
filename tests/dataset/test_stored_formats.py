"""A data set stored in format 1. Never rewrite it: a release that can't use it has broken users' data."""

import hashlib
import json
import random
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from tests.support.project import cli, merged
from tracemill import pull
from tracemill.dataset import journal, keys
from tracemill.dataset.journal import unfinished
from tracemill.dataset.journal.files import encode_segment, read_generations, read_traces
from tracemill.dataset.records import LISTING
from tracemill.dataset.runs.settings import require_runnable
from tracemill.dataset.state import DATASET, Notes
from tracemill.dataset.token_texts import read_token_texts
from tracemill.dataset.versions.listing import listing
from tracemill.dataset.versions.manifest import listing_key
from tracemill.dataset.versions.reader import open_version
from tracemill.errors import FatalError
from tracemill.quality.checks import CHECKS
from tracemill.recipe import load_recipe
from tracemill.recipe.connections import Connections
from tracemill.recipe.schema import Output
from tracemill.steps.pipeline import run_recipe
from tracemill.steps.prepare import prepare
from tracemill.steps.run import Run, current_run
from tracemill.storage import documents, open_storage
from tracemill.storage.tables import read_table, to_parquet
from tracemill.web import render_report


@pytest.fixture
def sample(tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "data/format-1", tmp_path / "sample")


def test_its_version_and_its_run_open_whole(sample):
    uri = str(sample / "out/sample")
    assert "4 published and 1 quarantined" in cli("verify", uri)
    assert pull(uri, sample / "pulled", "specforge").rows == 4
    run = current_run(open_storage(uri), Connections())
    assert "Published" in render_report(run.folder, run.settings)


def test_its_keys_still_match_so_nothing_is_generated_again(sample):
    assert list(sample.glob("out/sample/work/journal/**/*.seg")) and list(
        sample.glob("out/sample/work/journal/**/*.parquet")
    )
    content = yaml.safe_load((path := sample / "sample.yaml").read_text())
    path.write_text(yaml.safe_dump(merged(content, {"validate": {"checks": {"prompt_incomplete": "keep"}}})))
    recipe = load_recipe(path)  # its server is a closed port
    before = pull(recipe.uri, sample / "before", "specforge")
    run_recipe(recipe)
    assert open_version(recipe.uri).manifest.counts.pending == 0
    assert pull(recipe.uri, sample / "after", "specforge").rows == before.rows
    rows = [sorted(map(json.loads, (sample / name / "train.jsonl").open()), key=str) for name in ("before", "after")]
    assert rows[0] == rows[1]


def test_a_new_output_key_changes_a_versions_name_only_where_it_is_set(sample):
    class Later(Output):
        compression: str = "zstd"

    run = current_run(open_storage(str(sample / "out/sample")), Connections())
    chosen = json.loads(run.storage.get(run.folder.key("validation.json")))["chosen"]
    version = open_version(run.storage.uri).manifest.version
    output = run.recipe.output.model_dump()
    assert version.endswith(keys.version_content(chosen, Later(**output), False, ()))
    assert not version.endswith(keys.version_content(chosen, Later(**output, compression="lz4"), False, ()))


def test_a_new_sampling_value_changes_keys_only_where_it_is_set(sample, monkeypatch):
    monkeypatch.setitem(keys.NEUTRAL_SAMPLING, "typical_p", 1.0)
    model = current_run(open_storage(str(sample / "out/sample")), Connections()).settings.model
    released, neutral, changed = (
        keys.settings_key(msgspec.structs.replace(model, sampling=added | model.sampling), {}, 0, 0)
        for added in ({}, {"typical_p": 1.0}, {"typical_p": 0.9})
    )
    assert released == neutral != changed


def test_a_journal_that_lacks_later_columns_gives_the_same_version(sample):
    recipe = load_recipe(sample / "sample.yaml")
    run_recipe(recipe)
    storage, version = open_storage(recipe.uri), open_version(recipe.uri).manifest.version
    for key in journal.compact(storage):
        table = pq.read_table(pa.BufferReader(storage.get(key)))
        data = to_parquet(table.drop_columns(["reasoning_tokens", "faults", "checked_with", "logprobs"]))
        storage.put(f"{key.rpartition('/')[0]}/{hashlib.sha256(data).hexdigest()}.parquet", data)
        storage.delete([key])
    run_recipe(recipe)
    assert open_version(recipe.uri).manifest.version == version and not storage.list("work/damaged")


def test_segments_of_two_releases_in_one_chunk_are_all_kept(sample):
    storage = open_storage(str(sample / "out/sample"))
    traces = [trace for key in journal.compact(storage) for trace in read_traces(storage, key).values()]
    chunk = journal.folder("mixed", 0)
    storage.put(f"{chunk}/a/0.seg", encode_segment(traces[:1]))
    older = pa.ipc.open_stream(encode_segment(traces[1:])[38:]).read_all().drop_columns(["tools", "faults"])
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), older.schema) as stream:
        stream.write_table(older)
    body = b"\1" + bytes(sink.getvalue())
    storage.put(f"{chunk}/b/0.seg", b"TMSEG" + hashlib.sha256(body).digest() + body)
    files = journal.compact(storage, chunk)
    assert sum(len(read_generations(storage, key)) for key in files) == len(traces)
    kept = {id_: trace.output_ids.tolist() for key in files for id_, trace in read_traces(storage, key).items()}
    assert kept == {trace.generation.id: trace.output_ids.tolist() for trace in traces}


@pytest.mark.parametrize("path", ["priority", "model.audio_ids", "recipe.output.compression"])
def test_a_run_from_a_newer_release_names_that_release(sample, path):
    uri = str(sample / "out/sample")
    run = current_run(open_storage(uri), Connections())
    settings = json.loads(run.storage.get(run.folder.key("settings.json"))) | {"release": "7.1.0"}
    *sections, name = path.split(".")
    section = settings
    for step in sections:
        section = section[step]
    section[name] = 1
    run.storage.put("work/runs/newer/settings.json", json.dumps(settings).encode())
    with pytest.raises(FatalError, match=rf"{name}.*Install tracemill 7\.1\.0"):
        Run.open({"uri": uri, "connection": None, "run": "newer"}, Connections())


def test_a_run_with_a_check_from_a_newer_release_names_that_release(project):
    settings = prepare(project.set(validate={"checks": {"repetition": "keep"}}).recipe, dry=True).settings
    require_runnable(settings, CHECKS)
    with pytest.raises(FatalError, match=rf"repetition: unknown check.*Install tracemill {settings.release}"):
        require_runnable(settings, CHECKS.keys() - {"repetition"})


@pytest.mark.parametrize("name", ["sample", "curated"])
def test_a_run_that_an_earlier_release_began_does_not_go_on(sample, name):
    shutil.copytree(Path(__file__).parents[1] / "data/format-1-curated", sample, dirs_exist_ok=True)
    recipe = load_recipe(sample / f"{name}.yaml")
    run = current_run(open_storage(recipe.uri), Connections())
    with pytest.raises(FatalError, match=rf"An earlier release of tracemill began run {run.id}.*Start a new run"):
        prepare(recipe, run.id)


def test_a_flipped_bit_in_a_json_work_file_is_never_believed(sample):
    storage, chance = open_storage(str(sample / "out/sample")), random.Random(0)
    dataset = documents.update(storage, DATASET, Notes, lambda old: msgspec.structs.replace(old, epoch=3))
    intact, named = storage.get(DATASET), 0
    for at in range(len(intact)):
        data = bytearray(intact)
        data[at] ^= 1 << chance.randrange(8)
        try:
            assert documents.decode(bytes(data), Notes, DATASET) == dataset
        except FatalError as error:
            named += DATASET in str(error)
    assert named > 0.9 * len(intact)


def test_the_stored_stretches_of_an_unfinished_reply_still_join_up(project):
    data = (Path(__file__).parents[1] / "data/format-1-unfinished.seg").read_bytes()
    project.storage.put("work/unfinished/earlier/00000/attempt/000000.seg", data)
    stored = unfinished.for_chunk(project.storage, "later", 0, {"conversation"}, set())
    draft = unfinished.UnfinishedReply("conversation", "key", "", np.array([1, 2, 3], np.int32), stored["key"])
    assert (draft.ids.tolist(), draft.sessions) == ([4, 5, 6, 70000], ["first", "second"])


def test_stored_records_keep_their_samples_numbers_beside_one_that_has_none(project):
    data = (Path(__file__).parents[1] / "data/format-1-samples.seg").read_bytes()
    project.storage.put("work/journal/run/00000/attempt/000000.seg", data)
    index = journal.Index(project.storage, journal.compact(project.storage))
    assert [record.sample for key in (7, 8, 9) for record in index.lookup(f"{key:032x}")] == [0, 2, None]


def test_a_curated_set_opens_whole_and_what_it_forgot_stays_out(sample):
    """It has shared files, scores, rows left out for them, and a withdrawn version."""
    shutil.copytree(Path(__file__).parents[1] / "data/format-1-curated", sample, dirs_exist_ok=True)
    recipe = load_recipe(sample / "curated.yaml")  # its server is a closed port
    assert "4 published" in cli("verify", recipe.uri) and "was withdrawn, and replaced by" in cli(
        "versions", recipe.uri
    )
    assert pull(recipe.uri, sample / "pulled", "sft").rows == 4
    run_recipe(recipe)
    version = open_version(recipe.uri)
    rows = [row for file in version.files("data/") for row in version.table(file).to_pylist()]
    assert sorted((row["reference"], row["score"], json.loads(row["metadata"])["level"]) for row in rows) == [
        ("0", 1, 0),
        ("4", 1, 2),
        ("6", 1, 0),
        ("8", 1, 1),
    ]
    assert version.manifest.counts.low_score == 1


def test_stored_listings_and_token_texts_are_what_this_release_would_make(sample):
    """Otherwise a row would seem changed, beside its twin in a shard of an earlier night."""
    shutil.copytree(Path(__file__).parents[1] / "data/format-1-curated", sample, dirs_exist_ok=True)
    version = open_version(load_recipe(sample / "curated.yaml").uri)
    (shard,) = version.files("data/")
    made = pa.concat_tables(listing(version, shard, LISTING.names)).to_pylist()
    shutil.copytree(
        Path(__file__).parents[1] / "data/format-1-browsing", f"{version.storage.uri}/work", dirs_exist_ok=True
    )
    assert read_table(version.storage, listing_key(shard)).to_pylist() == made and len(made) == 4
    row, texts = version.table(shard).to_pylist()[0], read_token_texts(version.storage, version.manifest.model["parts"])
    assert texts.pieces(row["input_ids"])[-2:] == [(row["content"], False), ("<|im_end|>", True)]


def test_a_set_with_an_import_a_target_and_a_takedown_opens_whole_and_needs_no_server(sample):
    shutil.copytree(Path(__file__).parents[1] / "data/format-1-imported", sample, dirs_exist_ok=True)
    recipe = load_recipe(sample / "imported.yaml")  # its server is a closed port

    def rows():
        version = open_version(recipe.uri)
        found = [row for file in version.files("data/") for row in version.table(file).to_pylist()]
        return {row["source_id"]: (row["origin"], row["input_ids"]) for row in found}

    stored = rows()
    assert "6 published" in cli("verify", recipe.uri)
    assert (stored["q4"][0], stored["q6"][0]) == ("retokenized", "imported") and "q5" not in stored
    again = cli("import", sample / "imported.yaml", sample / "old.jsonl", "--sampling", "recipe", "--retokenize")
    assert "Would take 0 of 3" in again
    run_recipe(recipe)
    assert rows() == stored
