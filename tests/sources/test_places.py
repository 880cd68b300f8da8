"""Folders, globs, S3, the web and the Hub."""

import json
import os

import pytest

from tests.support.project import cli
from tracemill.dataset.storage import open_storage
from tracemill.errors import UsageError

FILES = {"b.jsonl": b'"b"', "a.csv": b"prompt\na", "deep/c.jsonl": b'"c"', "README.txt": b"Notes", "logo.png": b"\x89"}
CARD = b"""---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/train-*}
  - {split: test, path: main/test-*}
- config_name: socratic
  data_files: socratic/*
---
"""


@pytest.mark.parametrize("place", ["folder", "s3"])
def test_a_file_a_folder_and_globs(project, select, request, place):
    root = str(project.folder / "in") if place == "folder" else request.getfixturevalue("s3").uri
    storage = open_storage(root)
    for name, data in FILES.items():
        storage.put(name, data)
    for path, expected in {"": "abc", "/b.jsonl": "b", "/*.jsonl": "b", "/**/*.jsonl": "bc"}.items():
        assert select({"path": root + path}).texts == list(expected)
    with pytest.raises(UsageError, match="No data file is at"):
        select({"path": f"{root}/absent.jsonl"})

    before = select({"path": root}).staged
    storage.put("b.jsonl", b'"b"')
    assert select({"path": root}).staged == before
    storage.put("b.jsonl", b'"x"')
    assert select({"path": root}).texts == list("axc")


@pytest.mark.parametrize("tags", [True, False])
def test_a_download_is_retried_and_staged_once_and_its_signature_is_not_published(project, hub, tags, caplog):
    hub.web["/p.jsonl"], hub.failures, hub.tags = b'"a"\n"b"', 2, tags
    project.set(sources=[{"path": f"{hub.url}/p.jsonl?signature=hush"}]).run()
    assert len(project.rows()) == 2 and "Trying again" in caplog.text
    assert project.run().kind == "unchanged" and len(hub.downloads) == (1 if tags else 2)
    assert len(project.storage.list("work/staged")) == 2
    assert "hush" not in caplog.text
    assert not [key for key in project.storage.list("versions") if b"hush" in project.storage.get(key)]
    hub.web["/p.jsonl"] = b'"a"\n"b"\n"c"'
    project.run()
    assert len(project.rows()) == 3


def test_a_hub_data_set(project, hub, tmp_path):
    """Through the command line, since the Hub client reads its address when it is imported."""

    def rows(*questions):
        return "".join(
            json.dumps({"question": q, "answer": [1, "one"][n % 2]}) + "\n" for n, q in enumerate(questions)
        ).encode()

    files = {"README.md": CARD, "main/train-0.jsonl": rows("a", "b"), "main/train-1.jsonl": rows("c")}
    files |= {"main/test-0.jsonl": rows("t"), "socratic/train-0.jsonl": rows("s")}
    first = hub.push("openai/gsm8k", files)
    hub.tokens["openai/gsm8k"], hub.failures = "hf_hush", 1
    env = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
    env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_DISABLE_TELEMETRY": "1"}

    def run(source, status=0, **more):
        output = cli("run", project.set(sources=[source]).path, status=status, env=env | more)
        assert "hf_hush" not in output
        return output if status else sorted(row["messages"][0]["content"] for row in project.rows())

    assert "set HF_TOKEN" in run({"preset": "gsm8k"}, status=2)
    env["HF_TOKEN"] = "hf_hush"
    assert run({"preset": "gsm8k"}) == list("abc") and project.manifest.sources[0].revision == first
    assert set(hub.downloads) == {"main/train-0.jsonl", "main/train-1.jsonl"}
    assert "one of: train, test" in run({"preset": "gsm8k", "split": "dev"}, status=2)
    assert "socratic" in run({"hub": "openai/gsm8k"}, status=2)

    hub.push("openai/gsm8k", files | {"main/train-1.jsonl": rows("d")})
    assert run({"preset": "gsm8k"}) == list("abd")
    del env["HF_TOKEN"]
    project.set(hub_connection="hub")
    connection = json.dumps({"conn_type": "generic", "password": "hf_hush"})
    pinned = {"hub": "openai/gsm8k", "config": "main", "revision": first}
    assert run(pinned, AIRFLOW_CONN_HUB=connection, AIRFLOW_HOME=str(tmp_path / "airflow")) == list("abc")


def test_urls_that_differ_only_in_their_query_are_different_files(project, select, hub):
    hub.web, hub.tags = {"/export?gid=1": b'{"prompt": "a"}\n"b"', "/export?gid=2": b'{"prompt": "b"}'}, False
    project.set(exclude=[{"path": f"{hub.url}/export?gid=2"}])
    assert select({"path": f"{hub.url}/export?gid=1"}).texts == ["a"]
