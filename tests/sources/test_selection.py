"""Limits, filters, de-duplication and benchmarks."""

import pytest

from tests.support.project import last_user_turn, questions
from tracemill.errors import FatalError

BENCHMARK = "Natalia sold clips to 48 of her friends in April, and then she sold half as many clips in May."


def test_a_limit_counts_after_filters_and_duplicates(project, select):
    rows = [{"prompt": text, "lang": "de" if text in "bf" else "en"} for text in "aabcdef"]
    project.prompts(["c"], "first.jsonl").prompts(rows)
    found = select({"path": "first.jsonl"}, {"path": "set.jsonl", "where": {"lang": "en"}, "limit": 2})
    assert found.texts == ["c", "a", "d"]
    counts = found.counts[1]
    assert (counts.read, counts.selected, counts.duplicate, counts.filtered_by) == (7, 2, 2, {"where": 2, "limit": 1})


def test_normalised_and_exact_duplicates(project, select):
    project.prompts(["Why  rain", "why rain\n", " Why rain", "Why  rain", "Why, rain"])
    assert select({"path": "set.jsonl"}).texts == ["Why  rain", "Why, rain"]
    project.set(dedupe="exact")
    assert len(select({"path": "set.jsonl"}).texts) == 4


@pytest.mark.parametrize("shuffle", [False, True])
def test_raising_a_limit_gives_a_superset_without_staging_again(project, select, shuffle):
    project.prompts(questions(200))
    small, large = (select({"path": "set.jsonl", "limit": limit, "shuffle": shuffle}) for limit in (10, 30))
    assert set(small.texts) < set(large.texts) and small.staged == large.staged
    assert (small.texts == questions(10)) != shuffle


def test_a_sample_depends_on_the_seed_and_not_on_the_order(project, select):
    def sample(rows, seed):
        project.prompts(rows)
        return set(select({"path": "set.jsonl", "limit": 20, "shuffle": True, "seed": seed}).texts)

    assert sample(questions(200), 1) == sample(questions(200)[::-1], 1) != sample(questions(200), 2)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_growing_source_never_evicts_a_generated_prompt(project, server, shuffle):
    project.prompts(questions(10)).set(sources=[{"path": "set.jsonl", "limit": 5, "shuffle": shuffle}]).run()
    before = set(map(last_user_turn, project.rows()))
    project.prompts(questions(100, start=50) + questions(10)).run()
    assert set(map(last_user_turn, project.rows())) == before and len(server.ledger) == 5


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ({"Lang": ["en", "de"]}, "ab"),
        ({"lang": {"none_of": ["en"]}}, "bc"),
        ({"score": {"min": 2, "max": 5}}, "b"),
        ({"score": 10}, "c"),
        ({"ok": True, "lang": {"matches": "^e"}}, "a"),
    ],
)
def test_column_filters(select_file, where, expected):
    content = "prompt,lang,score,ok\na,en,1,TRUE\nb,de,2.5,true\nc,fr,10,false\n"
    assert select_file("p.csv", content, where=where).texts == list(expected)


@pytest.mark.parametrize(
    ("where", "message"), [({"lnag": "en"}, "column lnag, which no row has"), ({"lang": "xx"}, "every row is removed")]
)
def test_a_filter_that_leaves_nothing_is_an_error(select_file, where, message):
    with pytest.raises(FatalError, match=message):
        select_file("p.csv", "prompt,lang\na,en\n", where=where)


def test_benchmark_items_are_removed_by_overlap(project, select):
    chinese = "小明有五个苹果他吃了两个还剩下几个苹果"
    project.prompts([BENCHMARK, "What is 2 + 2?", "Write a function that adds two numbers.", chinese], "bench.jsonl")
    later_turn = {
        "messages": [{"role": r, "content": c} for r, c in (("user", "Hi"), ("assistant", ""), ("user", BENCHMARK))]
    }
    leaked = [f"Solve: {BENCHMARK.upper()[:70]}", "what is 2+2", "Please: write a function that adds two numbers!"]
    leaked.append({"system": f"An example: {BENCHMARK}", "prompt": "Now you."})
    clean = ["Natalia sold clips to 48 of her friends.", "What is 2 + 2 + 7?"]
    project.prompts([*leaked, later_turn, f"问题：{chinese}？", *clean]).set(exclude=[{"path": "bench.jsonl"}])
    found = select({"path": "set.jsonl"})
    assert found.texts == clean and found.counts[0].filtered_by == {"exclude": 6}
    project.prompts(["Another"], "bench.jsonl")
    assert len(select({"path": "set.jsonl"}).texts) == 8


@pytest.mark.slow
def test_chunks_stay_under_airflows_map_limit(project):
    project.prompts(questions(1100)).prompts(questions(1100, start=5000), "other.jsonl")
    project.set(sources=[{"path": "set.jsonl"}, {"path": "other.jsonl"}], generate={"chunk_size": 1})
    chunks = project.planned().folder.plan().chunks
    assert len(chunks) <= 1024 and sum(chunk.size for chunk in chunks) == 2200
