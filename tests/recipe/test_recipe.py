import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.support.project import ROOT, merged
from tracemill.errors import UsageError
from tracemill.recipe import Recipe, load_recipe

LEAST = {"name": "set", "model": {"path": "org/model"}, "sources": [{"path": "p.jsonl"}], "output": {"uri": "out"}}


def load(folder, **changes):
    (folder / "recipe.yaml").write_text(yaml.safe_dump(merged(LEAST, changes)))
    return load_recipe(folder / "recipe.yaml")


def test_relative_paths_start_at_the_recipe(tmp_path, own_home):
    (tmp_path / "org/model").mkdir(parents=True)
    recipe = load(tmp_path, server={"launch": {"python": "env/bin/python"}}, output={"uri": "$TRACEMILL_HOME/data/"})
    assert (recipe.model.path, recipe.sources[0].path) == (f"{tmp_path}/org/model", f"{tmp_path}/p.jsonl")
    assert (recipe.server.launch.python, recipe.uri) == (f"{tmp_path}/env/bin/python", f"{own_home}/data/set")


@pytest.mark.parametrize(
    "path", sorted([*ROOT.glob("dags/recipes/*.yaml"), *ROOT.glob("examples/*.yaml")]), ids=lambda path: path.stem
)
def test_a_stored_recipe_reads_back_the_same(path):
    recipe = load_recipe(path)
    assert Recipe.model_validate(recipe.stored()) == recipe


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        *(
            ({"ssh": [host]}, "write each host as")
            for host in ("-oProxyCommand=x", "a b", "a;b", "", None, "a@-b", "a\n")
        ),
        ({"ssh": ["a", "a"]}, "listed twice"),
        ({"ssh": ["a", "b", "c"], "nodes": 2}, "list that many hosts"),
        ({"nodes": 2}, "list that many hosts"),
        ({"ssh": ["a", "b"], "slurm": {}}, "the login node"),
        ({"ssh_config": "config"}, "no effect without ssh"),
        ({"prefill": {}}, "both prefill and decode"),
        ({"prefill": {}, "decode": {}, "replicas": 2}, "can't be combined"),
        ({"prefill": {"args": {"api_key": "x"}}, "decode": {}}, "is a secret"),
        ({"slurm": {"time": 720}}, "with its unit"),
        ({"slurm": {"time": "12:00:00"}}, "with its unit"),
        ({"slurm": {"args": {"job-name": "x"}}}, "tracemill's to set"),
    ],
)
def test_a_launch_that_makes_no_sense_is_refused(tmp_path, launch, message):
    with pytest.raises(UsageError, match=message):
        load(tmp_path, server={"launch": launch})


def test_a_path_in_a_remote_hosts_home_is_left_to_that_host(tmp_path):
    launch = {"ssh": "root@10.0.0.2:2222", "python": "~/env/bin/python", "slurm": {"time": "12h"}}
    recipe = load(tmp_path, server={"launch": launch})
    assert (recipe.server.launch.python, recipe.server.launch.ssh) == ("~/env/bin/python", ["root@10.0.0.2:2222"])
    assert Recipe.model_validate(recipe.stored()) == recipe


def test_the_kimi_recipe_mixes_eight_presets():
    sources = load_recipe(ROOT / "dags/recipes/kimi-k25.yaml").sources
    assert len({source.preset for source in sources}) == 8 and sum(source.limit for source in sources) == 88_000


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"samplng": {}}, r"samplng: unknown key\. Did you mean sampling\?"),
        ({"sampling": {"max_tokens": 5}}, r"sampling\.max_tokens: unknown key\. Use max_new_tokens\."),
        ({"sampling": {"stop": ["END"]}}, r"sampling\.stop: unknown key\. A reply ends only where the model ends it"),
        ({"sampling": {"min_new_tokens": 5}}, r"min_new_tokens: unknown key\. A reply ends only where"),
        ({"sources": [{"path": "a", "sampling": {"n": 2}}]}, r"sources\[0\]\.sampling\.n: unknown key\. Use samples"),
        ({"sources": [{"path": "a", "limt": 1}]}, r"sources\[0\]\.limt: unknown key\. Did you mean limit\?"),
        ({"model": {"reasoning": {"opne": "a"}}}, r"model\.reasoning\.opne: unknown key\. Did you mean open\?\Z"),
        ({"sources": [{"preset": "gsm8"}]}, r"unknown preset 'gsm8'\. Did you mean gsm8k\?"),
        ({"output": {"uri": "~data/out"}}, "there is no home folder ~data"),
        ({"output": None}, "output: is required"),
        ({"model": "org/model"}, r"model: must be a mapping, such as \{path: "),
        ({"name": "a/../b"}, "name: .* must be up to 100 letters"),
        ({"schedule": "nightly"}, "not a cron expression"),
        ({"sampling": {"top_p": 2}}, r"sampling\.top_p: must be less than or equal to 1"),
        ({"generate": {"chunk_size": True}}, r"generate\.chunk_size: must be a valid integer"),
        ({"server": {"urls": ["gpu1:30000"]}}, "http://host:port"),
        ({"server": {"urls": ["http://a"], "launch": {}}}, "not launch and urls"),
        ({"server": {"idle_timeout": "soon"}}, "not a duration"),
        ({"sources": [{"path": "a/p.jsonl"}, {"path": "b/p.csv"}]}, "2 sources are called 'p'"),
        ({"sources": [{"path": "p", "hub": "a/b"}]}, "give either `path`"),
        ({"output": {"uri": "gs://bucket"}}, "a folder or s3://"),
    ],
)
def test_an_error_names_the_key_and_the_fix(tmp_path, changes, message):
    with pytest.raises(UsageError, match=message):
        load(tmp_path, **changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"server": {"launch": {"args": {"api-key": "hush"}}}},
        {"server": {"launch": {"env": {"HF_TOKEN": "hush"}}}},
        {"server": {"urls": ["http://me:hush@gpu1"]}},
        {"output": {"uri": "s3://me:hush@bucket"}},
    ],
)
def test_secrets_are_refused_and_not_repeated(tmp_path, changes):
    with pytest.raises(UsageError, match="environment") as caught:
        load(tmp_path, **changes)
    assert "hush" not in str(caught.value)


def test_the_servers_environment_is_not_published(tmp_path):
    launch = {"env": {"GITHUB_TOKEN": "hush"}, "args": {"otlp_traces_endpoint": "http://me:hush@host"}}
    assert "hush" not in str(load(tmp_path, server={"launch": launch}).public())


def test_a_key_given_twice(tmp_path):
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(LEAST) + "name: other\n")
    with pytest.raises(UsageError, match="line 8: not valid YAML: name is given twice"):
        load_recipe(tmp_path / "recipe.yaml")


KEYS = st.sampled_from(["path", "launch", "args", "checks", "where", "preset", "urls", "reasoning", "system", 1, None])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
)


@given(st.sampled_from([*LEAST, "server", "validate", "schedule", "sampling", "exclude", "budget"]), VALUES)
def test_any_value_gives_a_recipe_or_a_usage_error(tmp_path_factory, key, value):
    try:
        recipe = load(tmp_path_factory.mktemp("any"), **{key: value})
    except UsageError as error:
        assert "is not a valid recipe:\n  " in str(error)
    else:
        assert Recipe.model_validate(recipe.stored()) == recipe


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"validate": {"checks": {"truncatd": "keep"}}}, r"unknown check\. Did you mean truncated\?"),
        ({"validate": {"custom": {"repetition": "mine:check"}}}, "has the name of a built-in check"),
        ({"output": {"exports": ["specforg"]}}, r"Did you mean specforge\?"),
    ],
)
def test_a_wrong_check_or_export_is_refused_before_anything_is_written(project, change, message):
    with pytest.raises(UsageError, match=message):
        project.set(**change).run()
    assert not project.storage.list("")
