"""A conversation written out as one text. Taken for a prompt, it would show the model the answers."""

import re
from dataclasses import dataclass

from tracemill.model.messages import Message
from tracemill.sources.rows import BadRow
from tracemill.sources.shapes.messages import ROLES, reply_of

_START = re.compile(r"(?:<s>|<bos>|<\|begin_of_text\|>|<\|startoftext\|>|<｜begin▁of▁sentence｜>|\[gMASK\]|<sop>|\s)*")
_END = re.compile(
    r"(?:<\|(?:im_end|eot_id|eom_id|eot|end|return|endoftext|end_of_text)\|>|<end_of_turn>|</?s>|<｜end▁of▁sentence｜>|\[/SYSTEM_PROMPT\]|\s)+\Z"
)
_SPEAKERS = {
    **ROLES,
    **dict.fromkeys(("[inst]", "instruction", "question", "q"), "user"),
    **dict.fromkeys(("[/inst]", "response", "answer", "a"), "assistant"),
    "[system_prompt]": "system",
}


@dataclass(frozen=True)
class Form:
    """One way to mark the turns in a text."""

    header: re.Pattern[str]  # of a turn; its group is the speaker
    certain: bool = True  # its headers are control tokens, which no plain prompt begins with


_FORMS = (
    Form(re.compile(r"<\|im_start\|>(\w+)(?:\n|<\|im_sep\|>)")),
    Form(re.compile(r"<\|(?:start_header_id|header_start)\|>(\w+)<\|(?:end_header_id|header_end)\|>")),
    Form(re.compile(r"<\|start\|>(\w+)(?:<\|channel\|>\w+)?(?:<\|message\|>|\Z)")),
    Form(re.compile(r"<start_of_turn>(\w+)\n")),
    Form(re.compile(r"<\|start_of_role\|>(\w+)<\|end_of_role\|>")),
    Form(re.compile(r"<[|｜](system|user|assistant|prompter)[|｜]>", re.I)),
    Form(re.compile(r"(\[/?INST\]|\[SYSTEM_PROMPT\])")),
    Form(re.compile(r"### ?(System|Human|User|Assistant):", re.I), certain=False),
    Form(re.compile(r"(?:^|(?<=\n))(System|Human|User|Assistant):", re.I), certain=False),
    Form(re.compile(r"\b(SYSTEM|USER|ASSISTANT):"), certain=False),
    Form(re.compile(r"<(human|bot)>:"), certain=False),
)
_QUIZ = Form(re.compile(r"(?:^|(?<=\n))(?:### ?)?(Question|Answer|Q|A):"), certain=False)
_ALPACA = Form(re.compile(r"### ?(Instruction|Response):"), certain=False)
_COMPLETION = Form(re.compile(r"(?:^|(?<=\n))(Human|User|Assistant|Bot):"))


def turns_to_complete(text: str) -> list[Message] | None:
    """The turns in a request's prompt that ends with the assistant's header, as Titan and Claude 2 take them."""
    if text.rstrip().endswith(("\nAssistant:", "\nBot:")) and _has_exchange(_COMPLETION, text):
        return read_transcript(text, _COMPLETION)
    return None


def form_of(text: str, anywhere: bool) -> Form | None:
    """`anywhere`: the text is likely a whole training example, so turns count after a preamble too."""
    start = _START.match(text).end()  # type: ignore[union-attr]
    if text[start : start + 1] in "<[#SsHhUu":  # nearly all texts are spared the rest
        for form in _FORMS:
            if form.header.match(text[start : start + 80]) and (form.certain or _has_exchange(form, text)):
                return form
    if "### Instruction:" in text[:600] and _has_exchange(_ALPACA, text):
        return _ALPACA
    if anywhere:
        for form in (*_FORMS, _QUIZ):
            if _has_exchange(form, text) and form.header.split(text)[-1].strip():  # its last turn is not empty
                return Form(form.header, certain=False)
    return None


def _has_exchange(form: Form, text: str) -> bool:
    roles = [_SPEAKERS.get(speaker.lower()) for speaker in form.header.findall(text)]
    return "user" in roles and "assistant" in roles[roles.index("user") :]


def read_transcript(text: str, form: Form) -> list[Message]:
    preamble, *pieces = form.header.split(text[_START.match(text).end() :])  # type: ignore[union-attr]
    messages = [Message("system", preamble.strip())] if preamble.strip() and form is not _ALPACA else []
    for speaker, said in zip(pieces[::2], pieces[1::2], strict=True):
        if (role := _SPEAKERS.get(speaker.lower())) is None:
            raise BadRow(f"it is already templated, with the unknown role {speaker[:40]!r}")
        said = (said[:-200] + _END.sub("", said[-200:])).strip()
        if system := re.match(r"<<SYS>>(.*?)<</SYS>>", said, re.S):
            messages.append(Message("system", system[1].strip()))
            said = said[system.end() :].strip()
        if form is _ALPACA and role == "user":
            said = "\n\n".join(filter(None, map(str.strip, said.split("### Input:"))))
        messages.append(reply_of(said) if role == "assistant" else Message(role, said))
    return messages
