"""What gets passed around names no host, login or home folder."""

import shutil

import pytest
from msgspec.structs import replace

from tests.support.project import Project, cli
from tests.support.stored import stored_text
from tracemill import pull
from tracemill.dataset.forgetting import forget
from tracemill.dataset.versions.privacy import Privacy
from tracemill.recipe import Recipe
from tracemill.recipe.connections import Connections
from tracemill.storage import documents, open_storage


def test_a_version_that_was_made_in_a_home_folder_does_not_name_it_and_still_works(tmp_path, model, serve, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "people/zebulon"))
    weights = shutil.copytree(model("qwen3"), home / "models/qwen3")
    project = Project(home / "work", weights).attach(serve(weights)).prompts(["Read /home/user/notes", {"prompt": ""}])
    (home / "work/checks.py").write_text("def never(row):\n    return False\n")
    folder = project.set(validate={"custom": {"never": "checks.py:never"}}).run().folder
    texts = stored_text(open_storage(f"{project.recipe.uri}/{folder}"))
    assert [key for key, text in texts.items() if "zebulon" in text] == []
    assert "/home/user/notes" in texts["manifest.json"] and "tracemillpull.for-" in texts["README.md"]
    assert str(weights) in pull(project.recipe.uri, tmp_path / "pulled", "speculators").script
    assert "1 row is in" in cli("pull", ".", tmp_path / "b", "--export", "sft", cwd=f"{project.recipe.uri}/{folder}")


@pytest.mark.parametrize("slurm", [None, {"account": "lab-7", "args": {"nodelist": "gpu9", "mail_user": "zeb@x.org"}}])
def test_a_published_recipe_names_no_host_or_login_and_is_still_a_recipe(project, slurm):
    launch = {"ssh": "zeb@gpu9.lab:2222", "python": "/nfs/home/zeb/env/bin/python", "model_path": "/scratch/zeb/qwen"}
    recipe = project.set(server={"urls": None, "launch": launch | {"slurm": slurm}}).recipe
    published = Privacy(recipe.stored()).recipe(recipe.public())
    assert not any(word in str(published) for word in ("zeb", "gpu9", "lab-7"))
    assert Privacy(recipe.stored()).text("http://gpu9.lab:30000 is down") == "http://***:30000 is down"
    assert Recipe.model_validate(published).server.launch.model_path == "/scratch/$USER/qwen"


def test_a_version_whose_mount_has_become_a_bare_tilde_can_be_amended(project):
    folder = project.prompts([{"id": name, "prompt": f"Who is {name}?"} for name in ("a", "b")]).run().folder
    launch = {"image": "sglang:1", "mounts": ["/home/zeb"]}
    launched = Recipe.model_validate(project.recipe.stored() | {"server": {"launch": launch}})
    published = Privacy(launched.stored()).recipe(launched.public())
    assert published["server"]["launch"]["mounts"] == ["~"]
    documents.write(project.storage, f"{folder}/manifest.json", replace(project.manifest, recipe=published))
    list(forget(project.recipe, Connections(), None, ["a"], apply=True))
    assert [row["source_id"] for row in project.rows()] == ["b"]
