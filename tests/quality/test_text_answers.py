"""The graders `choice`, `exact` and `verbatim`, and the marks that all graders read."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tracemill.quality.grading import options
from tracemill.quality.grading.marks import marks_in
from tracemill.quality.grading.texts import exact, verbatim

SEEDED = settings(max_examples=150, derandomize=True, deadline=None)


@pytest.mark.parametrize(
    "reply",
    [
        "The answer is (@). Its mass is $\\boxed{40}$.",
        "$\\boxed{F = ma}$, so the correct choice is @.",
        "\\boxed{\\textbf{(@) } 12}",
        "<answer>\n@. Argon\n</answer>",
        '{"reasoning": "The answer is A at first sight", "answer": "(@)"}',
        "{'answer': '@'}",
        "La réponse est @.",
        "La respuesta correcta es la opción @.",
        "Ответ: @",
        "正解は@です。",
        "정답은 @입니다.",
        "故选：@",
        "答案：（@）",
        "Answer: \\( @ \\).",
        "Answer: \\( \\text{@} \\) 40 g",
        "【解析】氩是稀有气体。\n【答案】@ <end>",
        "答案是A或D。然而它们都不是气体。答案是@。",
        "### Answer\n**@**",
        "#### @",
        "The answer is @. A common wrong answer is D.",
        "The answer is @, a noble gas.\n\nA. is a metal.\nD. is a liquid.",
        "A is a metal. Option @ is correct.",
        "The correct answer is:\n\n@) Argon",
        "(@) Argon, since it is inert.",
        "It is inert.\n\n**@**",
        "The answer is @.\n" + "It is inert. " * 1000,
    ],
)
def test_the_option_is_found_however_it_is_marked(reply):
    assert [options.score(reply.replace("@", letter), "B") for letter in "BC"] == [1, 0]


@pytest.mark.parametrize(
    "reply",
    [
        "The answer is (B) or (C).",
        "The answer is B, C.",
        "\\boxed{B} and \\boxed{C}",
        "The answer is (B) argon, or (C) xenon.",
        "The answer is:\nB. Argon\nC. Xenon",
        "\\boxed{B = \\mu H}",
        "The answer is B cells.",
        "The answer is N/A.",
        "It is not (B).",
        "Both (B) and (C) are gases.",
        "I think so.",
        "The answer is **B. Argon** and **D. Xenon**.",
        "The closest option is B.\nAnswer: BD",
        "Answer: A. Iron B. Argon C. Tin",
        "A: Argon is the one.",
        "A. is a metal.\nB",
        "I. Argon is inert.\nSo is xenon.",
        "The closest option is B.\nThe answer should be 7, which is not among the options.",
        "The answer is (A).\n\nThe answer is (B).",
        "The closest option is (B).\nAnswer: None of the above.",
        "",
    ],
)
def test_a_reply_that_settles_on_no_one_option_has_no_score(reply):
    assert options.score(reply, "B") is None


def test_any_option_of_a_column_of_lists_is_right():
    assert [options.score(letter, '["A","C"]\n') for letter in "ABC"] == [1, 0, 1]


@pytest.mark.parametrize(
    ("reply", "reference", "loosely", "strictly"),
    [
        ("The answer is 'tern'", "'TERN'", 1, 0),
        ("The answer is `'TERN'`.", "'TERN'", 1, 1),
        ('{"answer": "TERN"}', "'TERN'", 1, 1),
        ("<answer>a  b</answer>", "a b", 1, 0),
        ("Answer: ' a'", "'a'", 1, 0),
        ("The answer is [1,2,3].", "[1, 2, 3]", 1, 0),
        ('{"answer": [1, 2, 3]}', "[1, 2, 3]", 1, 1),
        ("The answer is 3", "[1,2,3]", 0, 0),
        ("The answer is 3", "[1,2,3]\n", 1, 1),
        ("The answer is [1, 2, 3]", "3", 0, 0),
        ("The answer is b", '["a", "b"]', None, None),
        ("The answer is c", '["a", "b"]', 0, 0),
        ("The answer is 102", "10²", 0, 0),
        ("The answer is ''", "''", 1, 1),
        ("```python\nif a:\n    b\n```", "if a:\n    b", 1, 1),
        ("Answer:\n```\nif a:\n  b\n```", "if a:\n    b", 1, 0),
        ("The answer is Paris. It lies on the Seine.", "Paris", 1, 1),
        ("**The answer is Paris.**", "Paris", 1, 1),
        ("答案是巴黎。", "巴黎", 1, 1),
        ("Yes, it does.", "no", 0, 0),
        ('{"answer": ["a", "b"]}', "['a', 'b']", 1, None),
        ("London", "Paris", 0, 0),
        ("The answer is (B) Paris.", "Paris", 1, None),
        ("The answer is (A) London.", "Paris", 0, 0),
        ("The answer is (B).", "Paris", None, None),
        ("The answer is } ].", "} ]", 1, 1),
        ("The answer is Paris, in France.", "Paris", None, None),
        ("The capital of France is Paris.", "Paris", None, None),
        ("The answer is 1,000", "1000", None, None),
        ("I don't know.", "Paris", None, None),
        ("", "''", None, None),
    ],
)
def test_exact_forgives_case_and_spacing_and_verbatim_does_not(reply, reference, loosely, strictly):
    assert (exact(reply, reference), verbatim(reply, reference)) == (loosely, strictly)


@SEEDED
@given(st.text("ab AB,'\"{}:1é\n"), st.text('ab "{}:\n'))
def test_a_json_answer_is_read_back_as_it_was_written(answer, reasoning):
    assert marks_in(json.dumps({"reasoning": reasoning, "answer": answer}))[-1].text == answer


PIECES = [*"AB()*{}$.:\n \"'`", "\\boxed{", "answer is", "<answer>", "</answer>", '{"answer":', "####"]


@SEEDED
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=4)).map("".join), st.text(min_size=1))
def test_any_reply_gets_a_score_or_none_and_names_at_most_one_option(reply, reference):
    assert {exact(reply, reference), verbatim(reply, reference)} <= {0, 1, None}
    assert sum(options.score(reply, letter) == 1 for letter in "ABC") <= 1
