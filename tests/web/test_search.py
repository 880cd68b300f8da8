"""`tracemill show --text` and the browser's Search, held to each other and to the rows that are there."""

import re

from tests.support.pages import link_named, listed, page, printed, text_in
from tests.support.project import questions
from tests.support.stored import holders
from tracemill.dataset.forgetting import forget
from tracemill.recipe.connections import Connections

LETTER = "Dear Ms  Zebulon,\r\n\r\n\tyour order\u00a0is late.\nRegards"
PROMPTS = {
    "letter": LETTER,
    "formula": "Is f(x) = a + b even?",
    "chinese": "你好\n世界",
    "long": "好" * 3000,
    "quarantined": "Zebulon again [unclosed]",
    "plain": "Größe 100% of the rapid order",
    "accents": "Rene\u0301e's café is well-known",
}
SEARCHES = {
    LETTER: {"letter"},
    "Dear Ms Zebulon, your order is late. Regards": {"letter"},
    "regards   DEAR": {"letter"},
    "f(x)=a+b": {"formula"},
    "你好世界": {"chinese"},
    "好" * 1000: {"long"},
    "GRÖßE 100%": {"plain"},
    "Renée\u2019s cafe\u0301 well\u2011known": {"accents"},  # as a mail program would have it
    "zebulon": {"letter", "quarantined", "low"},
    "order": {"letter", "plain"},
    "order formula": set(),
    "therapid": set(),
    ".*": set(),
    "formula": {"formula"},  # an id
    "quince": {"low", "high"},  # in a thought
    "ahoy": {"chat"},  # in a turn that the source gave the assistant
    "timbuktu": {"chat"},  # in a tool call
    "quince zebulon": {"low"},  # in a thought and in the prompt
}


def show(project, *options):
    return printed("show", project.recipe.uri, "--rows", 99, *options)


def test_the_terminal_and_the_browser_find_the_same_rows_whatever_the_order_case_and_spacing(project, server):
    server.b.respond = lambda text: "<think>Quince</think>The answer is 7." if "Sum " in text else None
    turns = [("user", "Hi"), ("assistant", "Ahoy"), ("user", "Bye")]
    chat = {"id": "chat", "messages": [{"role": role, "content": content} for role, content in turns]}
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"in": "Timbuktu"}'}}
    chat["messages"][1:1] = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Hot", "tool_call_id": "1"},
    ]
    chat["tools"] = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
    project.prompts([*({"id": name, "prompt": prompt} for name, prompt in PROMPTS.items()), chat, 5])
    sums = [{"id": "low", "prompt": "Sum for Zebulon", "answer": 8}, {"id": "high", "prompt": "Sum up", "answer": 7}]
    graded = {"path": "sums.jsonl", "reference_column": "answer", "grade": "exact", "keep_replies": "correct"}
    project.prompts(sums, "sums.jsonl").set(sources=[{"path": "set.jsonl", "turns": "last"}, graded])
    version = project.set(validate={"max_quarantined": 0.5}).run().version
    storage = project.storage
    rows = project.rows() + project.rows("quarantine/") + project.rows("low-score/")
    names = {row["id"]: row["source_id"] for row in rows}

    assert re.search(r'name="replies" value="true"\s+checked', page(storage, view="rows", version=version))
    for words, expected in SEARCHES.items():
        in_terminal = re.findall(r"^id (\w+)$", show(project, "--text", words), re.M)
        in_browser = [link["row"] for link in listed(storage, version=version, text=words, replies="true")]
        assert sorted(in_terminal) == sorted(in_browser), words
        assert {names[row_id] for row_id in in_browser} == expected, words

    assert re.search(r"set 9 \(rejected\).*set.jsonl, line 9", show(project, "--text", "not an object"), re.S)
    assert len(listed(storage, version=version, text="not an object", replies="true")) == 1
    assert "left out for its score" in show(project, "--reason", "low_score")
    assert [names[link["row"]] for link in listed(storage, version=version, reason="low_score")] == ["low"]

    only_prompts = page(storage, view="rows", version=version, text="quince")
    assert "No row matches Only the prompts were searched" in text_in(only_prompts)
    assert len(listed(storage, **link_named(only_prompts, "Search the replies too"))) == 2
    narrowed = page(storage, view="rows", version=version, text="quince", source="set", replies="true")
    assert len(listed(storage, **link_named(narrowed, "Search without them"))) == 2


def test_an_exact_id_comes_first_in_any_order(project):
    version = project.prompts([f"Is 5 more than {number}?" for number in range(60)]).run().version
    (row,) = (row for row in project.rows() if row["source_id"] == "5")
    for order in ("", "stored", "most_tokens"):
        found = [link["row"] for link in listed(project.storage, version=version, text="5", order=order)]
        assert found[0] == row["id"] and len(found) == len(set(found)) == 60
    assert re.findall(r"^id (\w+)$", show(project, "--text", "5"), re.M)[0] == row["id"]
    for start in (row["id"][:10], row["conversation_id"][:8]):
        assert [link["row"] for link in listed(project.storage, version=version, text=start)] == [row["id"]]


def test_a_rejected_row_is_found_by_its_id_and_text_which_is_never_published_and_can_be_forgotten(project):
    said = [{"role": "wizard", "content": "Zebulon lives at\nQuarry Lane"}]
    bad = {"id": "t-7", "messages": said, "note": "Private", "extra": {"headers": {"x": "Sesame"}}}
    other = {"id": "t-8", "messages": [{"role": "wizard", "content": "Abracadabra"}]}
    project.prompts([*questions(4), bad, other, {"id": "twin", "prompt": "Question 0"}])
    version = project.set(sources=[{"path": "set.jsonl", "ignore_columns": ["note"]}]).run().version
    storage = project.storage

    def found(text):
        return [link["row"] for link in listed(storage, version="latest", text=text)]

    assert found("t-7") == found("quarry zebulon") == ["set: set.jsonl, line 5"]
    assert found("twin") == ["set: set.jsonl, line 7"] and "t-7 (rejected)" in show(project, "--id", "t-7")
    assert not holders(storage, "Private", "Sesame")
    assert [key.split("/")[1] for key in holders(storage, "Zebulon")] == ["staged"]
    assert "not searched" not in page(storage, view="rows", version=version, text="zebulon")

    list(forget(project.recipe, Connections(), None, ["t-7"], apply=True))
    assert "rejected rows is not stored" in page(storage, view="rows", version="latest", text="abracadabra")
    project.prompts([*questions(5), bad, other]).run()
    assert found("abracadabra") == ["set: set.jsonl, line 7"] and not holders(storage, "Zebulon")


def test_a_search_says_that_it_has_not_looked_in_a_line_that_could_not_be_parsed(project):
    source = project.folder / "set.jsonl"
    source.write_text('{"prompt": "One"}\n{"prompt": "Zebulon\n' + source.read_text())
    project.run()
    assert "The text of 1 rejected row was not searched" in page(project.storage, version="latest", text="zebulon")


def test_rows_that_fail_a_kept_check_are_found_by_it(project):
    (project.folder / "checks.py").write_text("def odd(row): return int(row.source_id) % 2")
    project.prompts([*questions(4), "[empty]", "Two [empty]"]).set(validate={"checks": {"reasoning_empty": "keep"}})
    version, storage = project.run().version, project.storage
    names = {row["id"]: row["source_id"] for row in project.rows()}

    def failing(reason, **address):
        return [names[link["row"]] for link in listed(storage, reason=reason, **address or {"version": "latest"})]

    assert failing("reasoning_empty") == ["5", "6"]
    assert "kept though it fails reasoning_empty" in show(project, "--reason", "reasoning_empty")
    storage.delete(storage.list("work/kept-faults"))  # as an earlier release has left it
    assert failing("reasoning_empty") == ["5", "6"]
    storage.delete(storage.list("work/runs"))
    assert "their list is not stored" in page(storage, view="rows", version=version, reason="reasoning_empty")

    # A new check that is kept changes no row, so its findings belong to the version that stands.
    assert (
        project.set(validate={"custom": {"odd": "checks.py:odd"}, "checks": {"odd": "keep"}}).run().version == version
    )
    its_run = page(storage, **link_named(page(storage), "The last full run"))
    assert failing(**link_named(its_run, "odd (kept)")) == ["1", "3", "5"]
    assert show(project, "--reason", "odd").count("kept though") == 3
    list(forget(project.recipe, Connections(), None, ["5"], apply=True))
    assert failing("odd") == ["1", "3"] and project.manifest.statistics.faults == {"reasoning_empty": 1}
    assert len(storage.list("work/kept-faults")) == 1
