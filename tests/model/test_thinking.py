"""What a recipe says about thinking is done, or refused."""

import pytest

from tests.support import models
from tests.support.project import Project, cli, questions
from tests.support.templates import real_template
from tracemill.errors import FatalError, UsageError
from tracemill.model.arguments import alike_to_a_server
from tracemill.model.messages import Message
from tracemill.steps.pipeline import run_recipe
from tracemill.steps.prepare import prepare

BRACKETS = ("[THINK]", "[/THINK]")
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\nREPLY{{ m.content }}<|im_end|>\n{% endfor %}"
HEADER = "{% if add_generation_prompt %}<|im_start|>assistant\nEND{% endif %}"


def with_system(text):
    return {"messages": [{"role": "system", "content": text}, {"role": "user", "content": "Hi"}]}


def prepared(tmp_path, folder, **model):
    return prepare(Project(tmp_path, folder).set(model=model).recipe, dry=True)


@pytest.mark.parametrize(
    "endless",
    [
        "{% set all = range(99999) %}{% for i in all %}{% for j in all %}{% endfor %}{% endfor %}",
        "{% macro m(k) %}{% if k %}{{ m(k - 1) }}{{ m(k - 1) }}{% endif %}{% endmacro %}{{ m(50) }}",
    ],
)
def test_a_chat_template_that_never_ends_stops_the_run(project, monkeypatch, endless):
    monkeypatch.setattr("tracemill.model.template._SECONDS", 0.5)  # of the processor's time, not the clock's
    only_for_one_row = "{% if messages[0].content == 'Loop' %}" + endless + "{% endif %}"
    project.prompts([{"messages": [{"role": "user", "content": "Loop"}]}]).set(model={"chat_template": "own.jinja"})
    for start in (endless, only_for_one_row):
        (project.folder / "own.jinja").write_text(start + real_template("qwen3"))
        with pytest.raises(UsageError, match=r"takes over 0\.5 s for one prompt.*model\.chat_template"):
            project.planned()


def test_markers_a_wrapper_and_a_switch_that_are_in_no_table(project_for, tmp_path):
    reply = "{% if m.reasoning_content %}<|mull|>{{ m.reasoning_content }}<|settle|>{% endif %}"
    reply += "{{ '<|say|>' if m.role == 'assistant' }}"
    template = CHATML.replace("REPLY", reply) + HEADER.replace("END", "{{ '<|mull|>' if ponder }}")
    folder = models.stand_in(tmp_path / "model", template, "<|im_end|>")
    project, server = project_for(folder, respond=lambda _: "Hm<|settle|><|say|>Yes")
    project.run()
    assert {(row["reasoning"], row["content"]) for row in project.rows()} == {("Hm", "Yes")}
    assert project.manifest.model["template_kwargs"] == {"ponder": True}
    project.assert_matches(server.ledger, 5)


def test_a_switch_without_markers_is_refused_until_the_recipe_names_them(tmp_path):
    template = "{{ 'Think first.' if enable_thinking }}" + CHATML.replace("REPLY", "") + HEADER.replace("END", "")
    folder = models.stand_in(tmp_path / "model", template, "<|im_end|>")
    with pytest.raises(UsageError, match=r"enable_thinking, so the model reasons.*model\.reasoning"):
        prepared(tmp_path, folder)
    model = prepared(tmp_path, folder, reasoning={"open": "((", "close": "))"}).settings.model
    assert (model.markers, model.template_kwargs) == (("((", "))"), {"enable_thinking": True})


def test_each_effort_may_have_its_own_markers(tmp_path):
    folder = models.stand_in(tmp_path / "model", real_template("IFM-K2-Horizon"), "<|ifm|im_end|>")
    model = prepared(tmp_path, folder, template_kwargs={"reasoning_effort": "medium"}).settings.model
    assert model.markers == ("<ifm|think_fast>", "</ifm|think_fast>")


def test_reasoning_true_takes_the_models_own_markers(tmp_path, model):
    assert prepared(tmp_path, model("mistral-medium"), reasoning=True).settings.model.markers == BRACKETS


@pytest.mark.parametrize("thinks", [True, False])
def test_a_template_that_serves_both_kinds_of_model(project_for, tmp_path, thinks):
    folder = models.stand_in(tmp_path / "model", real_template("lfm2_2_5_v4"), "<|im_end|>")
    project, _ = project_for(folder, thinks=thinks)
    project.run()
    assert {(bool(row["reasoning"]), row["content"][:10]) for row in project.rows()} == {(thinks, "The answer")}


@pytest.mark.parametrize("cap", [16384, 12])
def test_preflight_stops_a_model_that_thinks_unexpectedly(project_for, cap):
    project, server = project_for("plain", respond=lambda _: "[THINK]Let me think about it.[/THINK]Yes")
    with pytest.raises(FatalError, match=r'model\.reasoning: \{open: "\[THINK\]", close: "\[/THINK\]"\}'):
        project.set(sampling={"max_new_tokens": cap}).run()
    assert not server.requests


def test_the_breaker_stops_it_if_the_canaries_did_not_make_it_think(project_for):
    project, server = project_for("plain", respond=lambda text: "[THINK]Hm[/THINK]Yes" if "Question" in text else "5")
    project.prompts(questions(200)).set(generate={"concurrency": 1})
    with pytest.raises(FatalError, match=r"circuit breaker.*\[THINK\].*Set model\.reasoning"):
        project.run()
    assert len(server.ledger) == 3
    project.set(model={"reasoning": list(BRACKETS)}, validate={"checks": {"reasoning_empty": "keep"}}).run()
    assert {row["reasoning"] for row in project.rows()} == {"Hm"} and len(server.ledger) == 200


def test_a_reply_may_quote_the_markers_that_its_prompt_mentions(project_for):
    project, _ = project_for("plain", respond=lambda text: "It ends in </think>." if "tag" in text else "5")
    project.prompts([f"What does the tag <think> end in? {n}" for n in range(5)]).run()
    assert len(project.rows()) == 5


def test_reasoning_false_turns_a_default_of_thinking_off(project_for, serve):
    project, server = project_for("smollm3", thinks=False)
    project.set(model={"reasoning": False}).run()
    assert "/no_think" in server.requests[0]["text"] and len(project.rows()) == 5
    with pytest.raises(FatalError, match="though thinking is to be off"):
        project.attach(serve("smollm3", thinks=True)).prompts(["Another"]).run()


@pytest.mark.parametrize("name", ["deepseek-r1", "deepseek-r1-0528", "qwen3-thinking-2507", "gpt-oss", "olmo-3-think"])
@pytest.mark.parametrize("off", [{"reasoning": False}, {"template_kwargs": {"enable_thinking": False}}])
def test_thinking_that_cannot_be_turned_off_is_refused(tmp_path, model, name, off):
    with pytest.raises(UsageError, match="has no switch for that"):
        prepared(tmp_path, model(name), **off)


@pytest.mark.parametrize(
    ("name", "row", "reply"),
    [("smollm3", with_system("/no_think"), "Yes"), ("qwen3", "Hi /no_think", "<think>\n\n</think>\n\nYes")],
)
def test_a_prompt_that_waives_the_thought_is_sound_without_one(project_for, name, row, reply):
    project, _ = project_for(name, respond=lambda text: reply if "no_think" in text else None)
    project.prompts([row, "Other"]).run()
    assert sorted(row["reasoning"][:3] for row in project.rows()) == ["", "Let"]


def test_a_row_that_would_put_the_switch_out_of_action_is_rejected(project_for):
    project, _ = project_for("granite-3.3")
    project.prompts([with_system("Be brief."), "One", "Two"]).run()
    assert "would not be asked to think" in project.rows("rejected/")[0]["reason"] and len(project.rows()) == 2


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("qwen3", {"enable_thinkng": False}, "thinking switch is enable_thinking"),
        ("qwen3", {"Enable-Thinking": False}, "thinking switch is enable_thinking"),
        ("qwen3", {"reasoning_effort": "none"}, "thinking switch is enable_thinking"),
        ("qwen3", {"enable_thinking": "false"}, "without quotes"),
        ("qwen3", {"enable_thinking": 0}, "true or false"),
        ("qwen3", {"enable_thinking": None}, "true or false"),
        ("qwen3", {"chat_template_kwargs": {"enable_thinking": False}}, "directly under"),
        ("qwen3", {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}, "directly under"),
        ("qwen3", {"thinking": {"type": "disabled"}}, "thinking switch is enable_thinking"),
        ("smollm3", {"thinking": False}, "thinking switch is enable_thinking"),
        ("granite-3.3", {"enable_thinking": True}, "thinking switch is thinking"),
        ("kimi-k2.5", {"enable_thinking": False}, "thinking switch is thinking"),
        ("deepseek-v4", {"enable_thinking": False}, "thinking switch is thinking"),
        ("deepseek-v4", {"thinking": "true"}, "without quotes"),
        ("deepseek-v4", {"reasoning_efort": "max"}, "effort is reasoning_effort"),
        ("deepseek-r1", {"enable_thinkng": True}, "looks like enable_thinking"),
        ("gpt-oss", {"reasoning_efort": "high"}, "effort is reasoning_effort"),
        ("gpt-oss", {"effort": "high"}, "effort is reasoning_effort"),
        ("gpt-oss", {"reasoning": "high"}, "effort is reasoning_effort"),
        ("gpt-oss", {"reasoning": {"effort": "high"}}, "directly under"),
        ("gpt-oss", {"reasoning_effort": "hgih"}, "Did you mean high"),
        ("gpt-oss", {"reasoning_effort": "High"}, "Did you mean high"),
        ("gpt-oss", {"reasoning_effort": True}, "no effort that the template knows"),
        ("gpt-oss", {"reasoning_effort": "none"}, "Known: high, low, medium"),
        ("minimax-m3", {"thinking_mode": "user"}, "enabled or disabled"),
        ("mistral-medium", {"reasoning_effort": "low"}, "Known: high, none"),
        ("minimax-m3", {"thinking_mode": "disable"}, "enabled or disabled"),
        ("nemotron-3", {"truncate_history_thinking": "false"}, "without quotes"),
    ],
)
def test_an_argument_that_would_be_misread_is_an_error(tmp_path, model, name, arguments, message):
    with pytest.raises(UsageError, match=message):
        prepared(tmp_path, model(name), template_kwargs=arguments)


@pytest.mark.parametrize(
    ("name", "arguments", "thinks"),
    [
        ("gpt-oss", {"reasoning_effort": "low", "model_identity": "You are Bo."}, True),
        ("deepseek-v4.1", {"reasoning_effort": 40}, True),
        ("deepseek-v4.1", {"thinking_mode": "chat"}, False),
        ("deepseek-v4", {"reasoning_effort": "max"}, True),
        ("mistral-medium", {"reasoning_effort": "none"}, False),
        ("minimax-m3", {"thinking_mode": "adaptive"}, True),
        ("gemma-4", {"preserve_thinking": True}, True),
    ],
)
def test_an_argument_that_the_template_takes(tmp_path, model, caplog, name, arguments, thinks):
    spec = prepared(tmp_path, model(name), template_kwargs=arguments).settings.model
    assert (
        arguments.items() <= spec.template_kwargs.items()
        and bool(spec.markers) == thinks
        and "no effect" not in caplog.text
    )


def test_settings_that_contradict_each_other(tmp_path, model):
    with pytest.raises(UsageError, match="another argument overrules it"):
        prepared(tmp_path, model("qwen3"), reasoning=False, template_kwargs={"enable_thinking": True})
    with pytest.raises(UsageError, match=r"turns thinking off, and model\.reasoning expects it"):
        prepared(tmp_path, model("qwen3"), reasoning=True, template_kwargs={"enable_thinking": False})


def test_check_warns_of_an_argument_that_is_never_read_and_shows_the_format(tmp_path, model):
    project = Project(tmp_path, model("gemma-4")).set(model={"template_kwargs": {"persona": "pirate"}})
    output = cli("check", project.path)
    assert "template_kwargs.persona has no effect" in output
    assert 'reasoning in <|channel>thought <channel|>; the template is given {"enable_thinking": true' in output


def test_a_template_that_wants_content_as_parts_still_gets_the_text(tmp_path):
    folder = models.stand_in(tmp_path / "model", real_template("idefics3"), "<end_of_utterance>")
    chat = prepared(tmp_path, folder).chat
    assert "User: Hello<end_of_utterance>" in chat.decode(chat.render([Message("user", "Hello")]))


def test_a_whole_thought_is_never_taken_for_a_quotation(project_for):
    project, _ = project_for("plain", respond=lambda text: "<think>Hm</think>Yes" if "Reason in" in text else "5")
    with pytest.raises(FatalError, match=r"Set model\.reasoning"):
        project.prompts([f"Reason in <think> </think> about {n}" for n in range(5)]).run()


def test_other_arguments_cost_only_the_prompts_that_they_change(project_for):
    project, server = project_for("smollm3")
    server.b.respond = lambda text: "Yes" if "/no_think" in text else None
    project.prompts([with_system("/no_think"), *questions(5)]).run()
    run_recipe(project.set(model={"template_kwargs": {"persona": "pirate"}}).recipe, trial=2)
    assert project.set(model={"template_kwargs": None}).run().kind == "unchanged" and len(server.ledger) == 6
    project.set(model={"reasoning": False}).run()
    assert len(server.ledger) == 11 and {row["content"] for row in project.rows()} == {"Yes"}
    project.set(model={"reasoning": None}).run()
    assert len(server.ledger) == 11 and sum(bool(row["reasoning"]) for row in project.rows()) == 5


@pytest.mark.parametrize(("after", "alike"), [({"thinking": True}, True), ({"thinking": False}, False)])
def test_where_the_server_renders_only_arguments_that_it_never_read_may_change_for_free(after, alike):
    before = {"thinking": True, "chat_template_kwargs": {"thinking": False}, "reasoning_efort": "max"}
    assert alike_to_a_server(before, after) == alike


@pytest.mark.parametrize(
    ("template", "turns"),
    [
        ("qwen3", [("user", "Hi"), ("assistant", "It ends in </think> always"), ("user", "So?")]),
        ("HuggingFaceTB-SmolLM3-3B", [("system", "See docs/thinking.md"), ("user", "Hi")]),
        ("NVIDIA-Nemotron-Nano-v2", [("user", "What does src/thinker.py do?")]),
    ],
)
def test_text_that_a_template_would_cut_rejects_its_row(tmp_path, template, turns):
    project = Project(tmp_path, models.stand_in(tmp_path / "model", real_template(template), "<|im_end|>"))
    project.prompts([{"messages": [{"role": r, "content": c} for r, c in turns]}, "One /no_think", "Two"])
    (staged,) = project.set(sources=[{"path": "set.jsonl", "turns": "last"}]).planned().staged()
    assert staged.rejected == 1 and "would cut text out of a turn" in staged.reading.warnings[0]


def test_a_call_that_was_parsed_before_its_reply_could_be_split_leaves_no_thought_in_the_content(project_for):
    call = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
    project, server = project_for("plain", flags={"tool_call_parser": "qwen"})
    project.prompts([{"prompt": "When?", "tools": [{"name": "clock"}]}])
    server.b.respond = lambda text: f"((Hm))Look.{call}" if "When?" in text else "((Hm))5"
    project.run()
    project.set(model={"reasoning": ["((", "))"]}).run()
    assert [(row["reasoning"], row["content"]) for row in project.rows()] == [("Hm", "Look.")]
