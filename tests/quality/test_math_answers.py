"""The `math` grader, called without the runner."""

from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tracemill.quality.grading import amounts, notation
from tracemill.quality.grading.mathematics import score

SEEDED = settings(max_examples=40, derandomize=True, deadline=None)


def boxed(answer, reference):
    return score(f"So we get $\\boxed{{{answer}}}$.", reference)


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        (r"4.5 \times 10^{33}", "4.5e33"),
        (r"4.5 \times 10^{-3}\,\mathrm{m\,s^{-1}}", "4.5E-03"),
        ("3 × 10⁸ m/s", "3e+8"),
        ("14", "14 (pears)"),
        ("14", "14 (square feet)"),
        (r"5\text{ cm}^2", "5"),
        (r"5 \text{ metres}", "5 m"),
        ("30", r"30^\circ"),
        (r"\$1{,}250.50", "1250.5"),
        ("1 000 000", "1,000,000"),
        ("2.5 million", "2500000"),
        ("2.5", "2,5"),
        ("1234.5", "1.234,5"),
        ("-1234.5", "-1\xa0234,5"),
        ("1250000", "1.250.000"),
        ("2{,}5", "2.5"),
        ("5, 2", "2,5"),
        ("100, 200", "100,200"),
        ("2020-01-02", "2020-01-02"),
        (r"x = 2 \text{ or } x = 6", "2, 6"),
        (r"\text{Yes}", "true"),
        (r"\text{east}", r"\text{East}"),
        ("12.5", r"12.5\%"),
        ("0.125", "12.5%"),
        (r"\frac{1}{8}", "12.5%"),
        ("three", "3"),
        ("1 1/2", "1.5"),
        (r"0.\overline{3}", "1/3"),
        ("0.333333", r"\frac13"),
        ("0.3", "0.30000000000000004"),
        (r"\frac{10}{3} \approx 3.33", "10/3"),
        ("2√2", r"\sqrt{8}"),
        (r"\frac{1}{\sqrt{2}}", r"\frac{\sqrt2}{2}"),
        (r"\sqrt{2}+\sqrt{3}", r"\sqrt{5+2\sqrt{6}}"),
        (r"\ln 4", r"2\ln 2"),
        (r"25\pi \text{ cm}^2", r"25\pi"),
        ("4:30 PM", r"\text{4:30 p.m.}"),
        ("16:30", "4:30 pm"),
        ("2:3", "2/3"),
        (r"\frac{9}{16}", "9:16"),
        (r"\frac{E_1 + 2E_2}{3}", r"\frac{1}{3} E_{1}+\frac{2}{3} E_{2}"),
        ("2 m", "m + m"),
        ("0.5x", r"\frac{x}{2}"),
        ("y = 2x + 3", "2x+3"),
        ("2x - y + 3 = 0", "y = 2x + 3"),
        (r"\left(\frac12, 3\right)", "(0.5,3)"),
        ("x > 2", r"(2,\infty)"),
        (r"(-\infty, 1) \cup (2, \infty)", r"(-\infty,1)\cup(2,\infty)"),
        (r"1 \pm \sqrt{2}", r"1-\sqrt2, 1+\sqrt2"),
        (r"\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}", r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}"),
        ("3 + 4i", "4i+3"),
        ("(1+i)^2", "2i"),
        (r"\frac{k T}{E_I}", r"\frac{T k}{E_{I}}"),
        ("7", "['7']"),
        ("0.5", '["3","1/2"]\n'),
        ("7", "Add them up. The answer is: 7"),
        ("42", "042"),
        ("sigma^2/n", r"\frac{\sigma^2}{n}"),
        ("{(-4, 9)}", "(-4,9)"),
        (r"{\left(1, \frac{\pi}{3}\right)}", r"(1, \frac{\pi}{3})"),
        ("3√17", r"3\sqrt{17}"),
        (r"\textbf{(D)}\ 40", "40"),
        (r"\textbf{(D)}\ 40", "D"),
        ("D", "(d)"),
        (r"\text{Area} = 40", "40"),
        ("7/8 = 0.875", r"\frac78"),
        ("1/4 x", r"\frac{x}{4}"),
        ("log10(7)", r"\log_{10} 7"),
        (r"\log_{3}(7)", r"\log_3 7"),
        (r"q \varepsilon_0", r"\epsilon_0 q"),
        (r"k_{\mathrm{B}} T", "k_B T"),
        ("2+γ", r"\gamma+2"),
        (r"\vec{u}-\vec{v}", r"\mathbf{u}-\mathbf{v}"),
        ("x^3 + c", "x^3+C"),
        (r"\color{blue}{\underline{8}}", "8"),
        (r"\langle 3, 1 \rangle", "(3,1)"),
        ("[0, 4)", r"\{x \mid 0 \le x < 4\}"),
        (r"\text{No solution}", r"\varnothing"),
        ("9", r"\mathrm{h}=9"),
        ("x = 9", "Solution is: $x=9$"),
        ("0.1541", "0.154"),
        ("0.25 or 25%", "0.25"),
        ("₤1,200", "1200"),
        ("9,000 - 1,500 = 7,500", "7500"),
        (r"y = 3 \sin 2t", r"$y=3 \sin 2 t \mathrm{~cm}$"),
        (r"1500\pi", r"$1,500 \pi \mathrm{N}-\mathrm{m}$"),
        (r"\emptyset", r"No solution : $\oslash$"),
        ("No", "No. Take $x = 1$ and $x = 2$."),
        ("7", "The sides are 2 and 7. So the area is 7."),
    ],
)
def test_one_value_in_two_spellings_is_right(answer, reference):
    assert boxed(answer, reference) == 1


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        ("r", "R"),
        ("v_a", "v_A"),
        (r"\omega t", r"\Omega t"),
        ("2e-30", "3e-30"),
        ("0", "1e-9"),
        (r"2^{-2005}", r"\frac{1}{2^{2004}}"),
        (r"\frac{\pi}{3^{71}}", r"\frac{\pi}{3^{70}}"),
        (r"\frac{x}{3^{71}}", r"\frac{x}{3^{70}}"),
        (r"(1, 3^{-71})", r"(1, 3^{-70})"),
        ("100000000000000000001", "100000000000000000000"),
        ("18.3", "18"),
        ("100", "100,100"),
        ("2", "2,2"),
        ("-0.5", "0.5"),
        ("4:30 am", "4:30 pm"),
        ("1:2:3", "1:3:2"),
        ("(2, 1)", "(1, 2)"),
        ("[1, 2)", "(1, 2)"),
        ("2", "2, 6"),
        ("3", "[1, 2, 3]"),
        (r"6\sqrt{2}", "6"),
        ("2x", "2"),
        (r"0.06\%", r"6\%"),
        (r"\text{No}", "true"),
        (r"\infty", "3"),
        ("2x = 10", "x = 4"),
        (r"\text{(D) } 41", "40"),
        (r"\text{(D) } 40", "B"),
        (r"\text{infinitely many}", "4"),
        (r"\text{no solution}", "4"),
        ("f(x) = 3x + 2", "y = 3x + 1"),
        ("x^3 + x + C", "x^3 + C"),
        ("a - b", "b - a"),
        ("x = 5, y = 4", "x = 4, y = 5"),
        (r"90 \text{ minutes}", "2"),
        ("96ms", "97"),
        ("[1.46, 3.2]", "(1.5, 3.3)"),
        ("x^2 - 3 = 0", "x^2 - 2"),
        ("0.1547", "0.154"),
        (r"e^{3000000}", "5"),
        ("Yes", "No. Take $x = 1$ and $x = 2$."),
    ],
)
def test_another_value_is_wrong_however_close_it_looks(answer, reference):
    assert boxed(answer, reference) == 0


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        ("0.33", "1/3"),
        (r"\pi", "3.14"),
        (r"4.47 \times 10^{33}", "4.5e33"),
        (r"500 \text{ cm}", "5 m"),
        (r"5 \text{ cm}", "5 m"),
        ("3 million", "3"),
        ("48g", "48"),
        (r"5 \text{ or more}", "5"),
        ("16:30", "4:30"),
        ("B", "12"),
        ("2020-01-02", "2020-02-01"),
        ("5-10", "10-15"),
        (r"\frac{\pi}{6}", r"30^\circ"),
        ("y = 3", "x = 3"),
        ("101_3", "101_2"),
        ("2, 6", '["2","6"]\n'),
        ("n/a", "n/a"),
        ("3", "N/A"),
        ("3", "It is the larger of 2 and 3"),
        ("2", "0 < i < 3"),
        ("x e", "x E"),
        ("x^T", "x"),
        (r"\gamma x", r"\Gamma x"),
        ("3k + 1", "3n + 1"),
        ("f(x) = 3x + 1", "y = 3x + 1"),
        (r"\sqrt{p}\sqrt{q}", r"\sqrt{pq}"),
        (r"\lfloor (n+2)/3 \rfloor", r"\lceil n/3 \rceil"),
        ("x^3", "x^3 + C"),
        ("(x+1)^2 + C", "x^2 + 2x + C"),
        ("C_1 x + C_2", "c_2 x + c_1"),
        (r"x < 0 \text{ or } x > 3", r"(-\infty,0)\cup(3,\infty)"),
        (r"\ln 5", r"\log 5"),
        ("1/4x", r"\frac{x}{4}"),
        ("97ms", "97"),
        (r"3 \pmod 7", "3"),
        (r"120 \text{ minutes}", "2"),
        ("4.7 microfarads", "4.7e-6"),
        ("78.5", r"25\pi"),
        ("314.00", r"100\pi"),
        (r"\frac23 \text{ or } 0.667", "2/3"),
        ("2, 5", "[2, 5]"),
        ("B, D", "BD"),
        ("(b)", "12"),
        ("H", "12"),
        ("t", "12"),
        ("[1.46, 3.27]", "(1.5, 3.3)"),
        ("[1.5, 3.3]", "(1.5, 3.3)"),
        ("7311", "7310.72"),
        ("x^2 - 2 = 0", "x^2 - 2"),
        ("g(3) needs more work", "12"),
        (r"\text{stable}", "true"),
        (r"\text{no solution}", "0"),
        ("12.54", "12.5"),
        ("70.066524", "70.06652"),
        ("147.89", "147.889"),
        ("4333.34", "4333.333"),
        ("0.25 or 30%", "0.25"),
        ("Yes", "Yes, no"),
    ],
)
def test_what_only_the_question_could_settle_has_no_score(answer, reference):
    assert boxed(answer, reference) is None


@pytest.mark.parametrize(
    "reply",
    [
        "Of 40, 4 break.\n#### {}",
        "#### {}\n\nThat is 4 fewer than 40.",
        "#### Step 1\nTake 4 from 40.\n#### Final Answer\n{}",
        "#### 1. Subtract\nShe has {} eggs.",
        "<answer>{}</answer> (not 40)",
        '{{"reasoning": "the answer is 40 less \\boxed{{4}}", "answer": {}}}',
        '```json\n{{"answer": "$\\frac{{{}}}{{1}}$", "reasoning": "40 - 4"}}\n```',
        "The answer is {}, because 4 of 40 break.",
        "**Final Answer:**\n\\[\n{}\n\\]",
        "40 - 4 个。答案是 {} 个。",
        "Die Antwort lautet {}.",
        "First \\boxed{{40}}. No, 4 break: \\boxed{{{}}}",
        "After 4 days she has **{} eggs**.\n\nLet me know if you have 1 more question!",
        "She gets 40 and breaks 4. So she is left with ${}.",
        "So:\n\\[\n\\text{{The answer is }} n = {}.\n\\]",
        "\\boxed{{\\text{{The answer is }} {}}}",
        'Of 40, 4 break.\n**answer**: "{}"',
        "The answer is {}.\nThis answer is correct.",
        "So she has 40 - 4 = 36 - 0 + 0 = {} eggs.",
    ],
)
def test_the_answer_is_found_however_it_is_marked(reply):
    assert (score(reply.format(36), "36"), score(reply.format(35), "36")) == (1, 0)


@pytest.mark.parametrize(
    "reply",
    [
        "36 is larger than 9.",
        "She has 36 eggs after 4 days.",
        "She has 36 eggs after four days.",
        "It can't be 36.",
        "We count.\nThe smallest square that has 36 as a factor of its",
        "She has more than 36 eggs.",
        "Answer: 3 boxes hold 36 eggs",
        "#### Step 36\nThat is hard to say.",
        "\\boxed{36}\nOn second thought, the answer is 35.",
        "\\boxed{}",
        "We add them up.\nStep 36",
        "First, we know that she has 36 eggs.",
        "We add them up.\nIt follows from Exhibit 36.",
        "We add them up.\nThe data are those from 2036.",
        "We add them up.\nThe sum is then divided by 36.",
        "We add them up.\nIf the price is $36, then",
        "We add them up.\nAt 36 units:",
        "",
    ],
)
def test_a_reply_whose_answer_cannot_be_told_has_no_score(reply):
    assert score(reply, "36") is None


def test_a_marked_yes_or_no_may_go_on_to_a_formula():
    reply = '{"answer": "No, y = 2"}'
    assert (score(reply, "No"), score(reply, "Yes")) == (1, 0)


def test_boxes_side_by_side_are_one_list():
    reply = r"The roots are $\boxed{2}$ and $\boxed{6}$."
    assert (score(reply, "6, 2"), score(reply, "6")) == (1, 0)


@SEEDED
@given(st.integers(-9999, 9999).filter(bool), st.integers(-30, 30))
def test_a_number_equals_itself_in_any_notation_and_not_its_neighbour(digits, power):
    reference, fraction = f"{digits}e{power}", Fraction(digits) * Fraction(10) ** power
    assert boxed(f"{Decimal(reference):,f}".replace("-", "−"), reference) == 1
    assert boxed(rf"\frac{{{fraction.numerator}}}{{{fraction.denominator}}}", reference) == 1
    assert boxed(rf"{digits + 1} \times 10^{{{power}}}", reference) == 0


PIECES = [*"0159x,.:%$(){}^ \n*=−²", "\\boxed{", "\\text{", "####", "answer is ", '"answer":', " cm", "e", "\\approx"]


@settings(SEEDED, max_examples=300)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3)).map("".join))
def test_any_text_is_read_as_words_or_as_values_or_not_at_all(text):
    found = [*amounts.of_reply(text, notation.read("1")), *map(notation.read, amounts.of_reference(text))]
    assert not any(answer.words and answer.values for answer in found)


@pytest.mark.parametrize(("answer", "reference"), [("-3", "(3)"), ("1234", "1.234"), ("1.234", "1,234")])
def test_a_reference_that_a_spreadsheet_may_mean_otherwise_never_fails_that_reading(answer, reference):
    assert boxed(answer, reference) != 0 and boxed("77", reference) == 0


@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [(r"0.37\%", "37", None), ("80.6", "0.806", None), ("0.806", "80.6", None), ("80.7", "0.806", 0), ("500", "5", 0)],
)
def test_a_rate_on_another_scale_gets_no_score(answer, reference, expected):
    assert score(rf"\boxed{{{answer}}}", reference) == expected


@pytest.mark.parametrize(
    ("question", "answer", "reference"),
    [
        ("Sales are in thousands. What is the total?", "$4,200,000", "4200"),
        ("The table is in $'000. What is the total?", "4.2 million", "4200"),
        ("It borrows $11 million. What does it cost?", "$11,122,222.22", "11.122"),
        ("It has $2bn, and spends $300 million. What is left?", "1700", "1.7"),
        ("What is the spread, in basis points?", "0.0037", "37"),
        ("The rates are 5% and 8%. What is the spread in bps?", "3", "300"),
        ("What is the spread?", "0.0037, which is so many basis points", "37"),
        ("How many cents is that?", "3", "300"),
        ("What percentage is red?", r"\frac{1}{4}", "25"),
        ("What is the energy in kJ?", "52000", "52"),
        ("What is the energy, in units of $10^5$ J?", "300000", "3"),
        ("What is the result of the sale?", "a loss of $5", "-5"),
        ("What is the result of the sale?", "(5)", "-5"),
        ("How fast is it? (Unit: 10 ^ 4 m/s)", "11180 m/s", "1.12"),
        ("What is the total?", "654 thousand", "653718"),
        ("By how much did sales decline?", "-5", "5"),
        ("What is the difference between the two years?", "5", "-5"),
        ("What is the change, in millions?", "a decrease of $5,000,000", "-5"),
    ],
)
def test_an_amount_whose_scale_or_sign_the_words_explain_is_not_wrong(question, answer, reference):
    assert score(f"The answer is {answer}.", reference, question=question) is None
    assert score(f"The answer is {answer}.", "77", question=question) == 0


@pytest.mark.parametrize(
    ("question", "reply", "reference"),
    [
        ("Find x.", r"\boxed{-3}", "3"),
        ("Find x.", r"\boxed{50}", "5"),
        ("Find x.", r"\boxed{5000}", "5"),
        ("Find x, to the nearest thousandth.", r"\boxed{5000}", "5"),
        ("Sales are in thousands, and rose by 3%.", r"\boxed{50}", "5"),
        ("Sales are in thousands.", r"\boxed{-5000}", "5"),
        ("Sales are in thousands or millions.", "The answer is 5 million.", "5 thousand"),
        ("Find the positive difference between the roots.", r"\boxed{-3}", "3"),
        ("Find x.", r"Without loss of generality, f is decreasing. \boxed{3}", "-3"),
        ("Find x.", r"The values decrease, so it is \boxed{-3}", "3"),
    ],
)
def test_another_scale_or_sign_that_no_word_explains_is_wrong(question, reply, reference):
    assert score(reply, reference, question=question) == 0


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ("in millions", 1),
        ("in thousands", None),
        ("in all", None),
        ("of $2 million each", 1),
        ("of $2 million, less $5 thousand", None),
    ],
)
def test_an_amount_on_the_scale_that_was_asked_for_is_right(asked, expected):
    assert score("The answer is $6 million.", "6", question=f"What is the cost {asked}?") == expected
