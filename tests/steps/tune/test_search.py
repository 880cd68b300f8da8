"""Which setting follows which limit, on GPUs too."""

import pytest
import yaml

from tests.support.project import merged
from tracemill.dataset.runs.tuning import Gain, Setting, Try, Tuning
from tracemill.dataset.runs.usage import Limit
from tracemill.launch.plan.cookbook import _effect_of
from tracemill.launch.plan.footprint import Footprint
from tracemill.launch.plan.parallel import layout
from tracemill.recipe import Recipe
from tracemill.steps.tune.lines import lines_for, with_setting
from tracemill.steps.tune.search import Search

DENSE = Footprint(0, "bfloat16", None, heads=32, kv_heads=8, cache_values=1, attention_bytes=1, cache_parts=8)
LATENT = Footprint(0, "bfloat16", None, heads=64, kv_heads=64, cache_values=1, attention_bytes=1, cache_parts=1)
FLAGS = {"tp_size": 1, "mem_fraction_static": 0.85, "chunked_prefill_size": 8192}
BETTER, SAME, WORSE = 1.5, 1.01, 0.7


def recipe_with(**launch):
    required = {"name": "set", "model": {"path": "a/b"}, "sources": [{"path": "/p.jsonl"}], "output": {"uri": "/out"}}
    return Recipe.model_validate(required | {"server": {"launch": launch}})


def settings_tried(limit, outcomes=(), *, size=DENSE, servers=1, flags=None, fits=True, **launch):
    """`outcomes` has each later try's gain, or None if it fails, and perhaps its limit. Further tries gain nothing."""
    search, outcomes = Search(recipe_with(**launch), size, lambda _: fits), iter(outcomes)
    flags = FLAGS | (flags or {})
    tries = [Try(1, Setting(), flags=flags, servers=servers, slots=48, limit=limit, rate=100)]
    while step := search.next_step(Tuning(tries)):
        outcome, best = next(outcomes, SAME), Tuning(tries).ranked[0]
        factor, own_limit = outcome if isinstance(outcome, tuple) else (outcome, best.limit)
        gain = factor and Gain(best.number, factor, noise=1.05)
        tries.append(
            Try(
                len(tries) + 1,
                step.setting,
                step.move,
                step.base,
                failure=None if factor else "no",
                flags=flags | step.setting.args,
                servers=step.setting.replicas or servers,
                slots=step.setting.args.get("max_running_requests", 48),
                limit=own_limit,
                gain=gain,
                rate=best.rate * (factor if factor not in (None, SAME) else 1),
            )
        )
        assert not any(map(_effect_of, step.setting.args))
        Recipe.model_validate(with_setting(search.recipe.stored(), step.setting))
    return [str(each.setting) for each in tries[1:]]


@pytest.mark.parametrize(
    ("outcomes", "slots"),
    [([BETTER, SAME], [192, 768]), ([1.07], [192]), ([None, BETTER], [192, 96]), ([WORSE, WORSE], [192, 96])],
)
def test_slots_grow_for_as_long_as_that_pays_and_by_less_after_too_large_a_step(outcomes, slots):
    assert settings_tried(Limit.SLOTS, outcomes) == [f"max_running_requests {count}" for count in slots]


def test_a_second_limit_that_has_eaten_a_gain_is_lifted_too():
    cpu = {"device": "cpu", "max_total_tokens": 1024}
    tried = settings_tried(Limit.SLOTS, [(SAME, Limit.POOL)], flags=cpu)
    assert tried == ["max_running_requests 192", "max_running_requests 192, max_total_tokens 4096"]


@pytest.mark.parametrize(("second_limit", "lifted"), [(Limit.POOL, "max_total_tokens"), (Limit.CONCURRENCY, "auto")])
def test_slots_grow_again_once_the_limit_that_had_eaten_their_gain_is_lifted(second_limit, lifted):
    cpu = {"device": "cpu", "max_total_tokens": 1024}
    tried = settings_tried(Limit.SLOTS, [(SAME, second_limit), (BETTER, Limit.SLOTS)], flags=cpu)
    assert len(tried) == 3 and "max_running_requests 768" in tried[2] and lifted in tried[2]


@pytest.mark.parametrize(
    ("flags", "setting"),
    [
        ({}, "max_running_requests 192, mamba_full_memory_ratio 3.6"),
        ({"max_running_requests": 64}, "max_running_requests 256, mamba_full_memory_ratio 3.6"),
        ({"max_running_requests": 48}, "max_running_requests 192"),
        ({"max_mamba_cache_size": 240}, "max_running_requests 192, max_mamba_cache_size 960"),
        ({"max_mamba_cache_size": 1000, "max_running_requests": 48}, "max_running_requests 192"),
    ],
)
def test_a_mamba_cache_that_caps_the_slots_grows_with_them(flags, setting):
    assert settings_tried(Limit.SLOTS, flags={"mamba_full_memory_ratio": 0.9} | flags)[0] == setting


def test_a_cpus_pool_does_not_outgrow_its_host():
    assert settings_tried(Limit.POOL, flags={"device": "cpu", "max_total_tokens": 1024}, fits=False) == []


def test_a_latent_cache_that_fills_its_pool_gets_attention_dp_first():
    assert settings_tried(Limit.POOL, size=LATENT, flags={"tp_size": 8}) == [
        "attn_dp_size 8",
        "mem_fraction_static 0.93, chunked_prefill_size 8192",
        "replicas 2, tp_size 4",
    ]


def test_replicas_that_fill_their_pools_are_joined_on_the_same_gpus_and_not_split_again():
    tried = settings_tried(Limit.POOL, [BETTER], servers=4, replicas=4, args={"max_running_requests": 48})
    assert tried[:2] == [
        "replicas 2, tp_size 2, max_running_requests 96",
        "replicas 1, tp_size 4, max_running_requests 192",
    ]
    assert len(tried) == 3 and "mem_fraction_static" in tried[2]


def test_a_prefill_size_is_given_as_the_flag_has_it_and_keeps_the_memory_fraction():
    flags = {"tp_size": 4, "attn_dp_size": 4, "chunked_prefill_size": 512}
    assert settings_tried(Limit.PREFILL, flags=flags, args={"tp": 4, "attn_dp_size": 4}) == [
        "mem_fraction_static 0.85, chunked_prefill_size 8192",
        "replicas 2, tp_size 2, attn_dp_size 2",
        "attn_dp_size 1",
    ]


def test_the_drafter_and_the_recipes_concurrency_are_taken_away():
    assert settings_tried(Limit.CONCURRENCY, drafter="/drafter") == ["concurrency auto", "no drafter"]


@pytest.mark.parametrize(
    "how",
    [
        {"flags": {"tp_size": 2, "enable_deterministic_inference": True}, "drafter": "/drafter"},
        {"flags": {"tp_size": 2, "device": "cpu"}},
        {"flags": {"tp_size": 2}, "prefill": {}, "decode": {}},
        {"flags": {"tp_size": 8}, "nodes": 2, "ssh": ["a", "b"]},
    ],
)
def test_a_split_that_would_show_or_cannot_change_is_left_alone(how):
    assert settings_tried(Limit.CLIENT, **how) == []


def test_a_size_replaces_the_recipes_in_any_spelling():
    stored = recipe_with(args={"tp": 8, "ep": 8, "attention_data_parallel_size": 8}).stored()
    changed = with_setting(stored, Setting({"tp_size": 4, "ep_size": 4, "attn_dp_size": 4}))
    split = layout(changed["server"]["launch"]["args"])
    assert (split.tp, split.expert_groups, split.attention_groups) == (4, 4, 4)


def test_the_drafters_flags_go_with_it():
    stored = recipe_with(drafter="/drafter", args={"speculative_num_steps": 5, "dtype": "bfloat16"}).stored()
    lines = yaml.safe_load(lines_for(stored, Setting(without_drafter=True)))
    assert lines == {"server": {"launch": {"args": {"dtype": "bfloat16"}, "drafter": None}}}


def test_the_lines_to_paste_give_the_setting_and_keep_the_other_flags():
    recipe = recipe_with(args={"tp": 4, "kv_cache_dtype": "fp8_e4m3"})
    lines = yaml.safe_load(lines_for(recipe.stored(), Setting({"tp_size": 2}, replicas=2, any_concurrency=True)))
    assert lines["server"] == {"launch": {"replicas": 2, "args": {"kv_cache_dtype": "fp8_e4m3", "tp_size": 2}}}
    assert Recipe.model_validate(merged(recipe_with().stored(), lines)).generate.concurrency is None

    apart = recipe_with(prefill={}, decode={}).stored()
    sides = yaml.safe_load(lines_for(apart, Setting({"chunked_prefill_size": 1, "max_running_requests": 2})))
    assert [side["args"] for side in sides["server"]["launch"].values()] == [
        {"chunked_prefill_size": 1},
        {"max_running_requests": 2},
    ]
