"""What the trigger form, or a call of Airflow's API, changes of a recipe."""

import pytest

from tests.support.project import questions
from tracemill.errors import FatalError, UsageError
from tracemill.recipe.form import Choices, Form, apply_form
from tracemill.steps.generate import generate
from tracemill.steps.pipeline import conclude
from tracemill.steps.plan import plan
from tracemill.steps.prepare import prepare
from tracemill.steps.stage import stage

UNTOUCHED = dict.fromkeys(Form.model_fields)


@pytest.fixture
def recipe(project):
    sampling = {"temperature": 0.3, "top_p": 0.5}
    return project.set(
        sources=[{"path": "a"}, {"path": "b"}], budget={"time": "1h", "tokens": 5}, sampling=sampling
    ).recipe


@pytest.mark.parametrize("values", [{}, UNTOUCHED, UNTOUCHED | {"sources": [], "generate_only": [], "refresh": ""}])
def test_an_untouched_field_means_the_recipes(recipe, values):
    assert apply_form(recipe, values) == (recipe, Choices())


def test_only_what_differs_from_the_recipe_is_an_override(recipe):
    changed, choices = apply_form(recipe, UNTOUCHED | {"temperature": 0, "top_p": 0.5, "budget_tokens": 0})
    assert (changed.sampling.temperature, changed.budget.tokens, changed.budget.time) == (0, None, 3600)
    assert choices.overrides == {"temperature": (0.3, 0), "budget_tokens": (5, None)}


def test_null_means_the_recipes_value_in_a_call_of_the_api_too(recipe):
    values = {"sources": ["b"], "temperature": None, "budget_hours": None, "trial_rows": 3}
    changed, choices = apply_form(recipe, values)
    assert ([s.label for s in changed.sources], choices.trial) == (["b"], 3)
    assert (changed.sampling, changed.budget) == (recipe.sampling, recipe.budget)


@pytest.mark.parametrize("typed", ["50000000", "50,000,000", " 50 000 000 ", "50_000_000", "50M", "0.05b", "5e7", 5e7])
def test_a_count_is_read_as_people_type_it(recipe, typed):
    assert apply_form(recipe, {"budget_tokens": typed})[0].budget.tokens == 50_000_000


def test_every_field_takes_text_or_a_number(recipe):
    numbers = {"trial_rows": 1000, "temperature": 0.7, "top_p": 1, "max_new_tokens": 16384, "seed": -3, "samples": 2}
    numbers |= {"budget_hours": 0.5, "budget_tokens": 0}
    typed = {name: f"{number:,}" for name, number in numbers.items()} | {"tune_hours": " "}
    changed, choices = apply_form(recipe, typed)
    assert (changed, choices) == apply_form(recipe, numbers)
    assert (changed.sampling.max_new_tokens, changed.budget.time, choices.trial) == (16384, 1800, 1000)


def test_a_recipes_counts_are_read_in_the_same_way(project):
    recipe = project.set(budget={"tokens": "1.5B"}, sampling={"max_new_tokens": "16,384"}).recipe
    assert (recipe.budget.tokens, recipe.sampling.max_new_tokens) == (1_500_000_000, 16384)


@pytest.mark.parametrize("typed", ["16.384", "16.000", "16,38", "0,500", "1,000 000", "1,5M", "1.0005k", "lots"])
def test_a_count_that_could_be_misread_is_refused(recipe, typed):
    with pytest.raises(UsageError, match=f"max_new_tokens: '{typed}' is not a whole number; write it as"):
        apply_form(recipe, {"max_new_tokens": typed})


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"sources": ["c"]}, "unknown source 'c'"),
        ({"sources": ["a"], "generate_only": ["b"]}, "unknown source 'b'"),
        ({"generate_only": ["b"], "trial_rows": 1}, "A trial samples every source"),
        ({"top_p": 2}, r"sampling\.top_p: must be less"),
        ({"temperature": "0,7"}, "temperature: '0,7' is not a plain number"),
        ({"budget_hours": "30m"}, "budget_hours: '30m' is not a plain number"),
        ({"budget_hours": "-1"}, "budget_hours: must be greater"),
        ({"budget_tokens": "-1"}, r"budget\.tokens: must be greater"),
        ({"temprature": 1}, "Did you mean temperature"),
        ({"temprature": None}, "Did you mean temperature"),
        ({"model": {"trust_remote_code": True}}, "model: unknown key"),
    ],
)
def test_a_wrong_value_is_refused(recipe, values, message):
    with pytest.raises(UsageError, match=message):
        apply_form(recipe, values)


def triggered(project, **values):
    recipe, choices = apply_form(project.recipe, values)
    run = prepare(recipe, choices=choices)
    try:
        for source in recipe.sources:
            stage(run, source.label)
        for chunk in plan(run).chunks:
            generate(run, chunk.index)
        return conclude(run)
    finally:
        run.hold.release()


def test_generating_only_some_sources_keeps_the_rows_of_the_others(project, server):
    project.prompts(questions(4, "of b"), "b.jsonl").set(sources=[{"path": "set.jsonl"}, {"path": "b.jsonl"}]).run()
    project.prompts(questions(8)).prompts(questions(6, "of b"), "b.jsonl")
    assert triggered(project, generate_only=["set"]).moved_latest and len(server.ledger) == 12
    assert {s.name: (s.output.published, s.output.pending) for s in project.manifest.sources} == {
        "set": (8, 0),
        "b": (4, 2),
    }
    assert project.manifest.length_bias is None

    for change in ({"temperature": 0.1}, {"seed": 3}):
        with pytest.raises(FatalError, match="Source b can't keep its rows: 4 of its prompts"):
            triggered(project, generate_only=["set"], **change)
    project.run()
    project.assert_matches(server.ledger, 14)
    with pytest.raises(FatalError, match="Source b can't keep its rows: 6 of its prompts"):
        triggered(project, generate_only=["set"], refresh="all")
    assert len(server.ledger) == 14
