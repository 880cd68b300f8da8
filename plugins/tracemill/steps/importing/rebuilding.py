"""From a reply's text back to ids, laid out as the model writes a reply."""

import numpy as np

from tracemill.model.chat import Chat
from tracemill.model.messages import Ids
from tracemill.model.template import QUESTION, Unrenderable
from tracemill.sources.replies import ReplyText
from tracemill.sources.rows import BadRow

_THOUGHT = "zq0thought"
_ANSWER = "zq0answer"
_GONE = "its reasoning is gone, so its prompt is left to be generated"


class Rebuilder:
    """For one mode. The chat template shows what stands around a thought, and which token ends a turn."""

    def __init__(self, chat: Chat) -> None:
        assert chat.template
        self._chat = chat
        spec = chat.spec
        self._stops = [chat.decode([id_]) for id_ in spec.stop_ids]
        as_last, as_earlier = (self._rendered(has_next_turn) for has_next_turn in (False, True))
        endings = chat.encode(as_last.partition(_ANSWER)[2] + as_earlier.partition(_ANSWER)[2])
        self._stop_id = next((id_ for id_ in endings if id_ in spec.stop_ids), spec.stop_ids[0])

        opener, closer = spec.markers or ("", "")
        lead = spec.wrapper[0]
        before, shown, after = as_last.partition(_THOUGHT)
        between = after.partition(_ANSWER)[0]
        if shown and opener in before and closer in between:
            self._opening = opener + before.rpartition(opener)[2]
            self._closing = between if lead in between else between + lead
        elif chat.channels:
            self._opening = opener
            self._closing = f"{closer}<|start|>assistant<|channel|>final<|message|>"
        else:  # the template drops every thought
            self._opening = f"{opener}\n"
            self._closing = f"\n{closer}\n\n{lead}"

    def ids(self, reply: ReplyText, prompt_ids: Ids, is_cut: bool) -> Ids:
        """They end with the stop token unless the reply was cut."""
        if reply.has_calls:
            raise BadRow("it calls a tool, and a server's parser doesn't keep the text that the model wrote for that")
        content = reply.content
        for stop in filter(None, self._stops):
            if content.rstrip().endswith(stop):
                content = content.rstrip().removesuffix(stop)
                is_cut = False
        text, is_whole = self._text(reply.reasoning, content, prompt_ids, is_cut)
        ids = self._chat.encode(text)
        if self._chat.decode(ids).strip() != text.strip():
            raise BadRow("this model's tokenizer changes its text")
        return np.array([*ids, self._stop_id] if is_whole else ids, np.int32)

    def _text(self, thought: str, content: str, prompt_ids: Ids, is_cut: bool) -> tuple[str, bool]:
        """The reply as the model wrote it, and whether it has ended."""
        spec = self._chat.spec
        if spec.markers is None:
            if thought:
                raise BadRow("it has a thought, and the recipe's replies have none")
            return self._answer(spec.wrapper[0], content, is_cut), not is_cut
        opener, closer = spec.markers
        is_opened = self._chat.ends_with(prompt_ids, opener)
        is_verbatim = not thought  # no parser has trimmed its white space
        if is_verbatim:
            has_opener = content.lstrip().startswith(opener)
            if not has_opener and closer not in content:
                if is_opened or (spec.must_think and not self._chat.ends_with(prompt_ids, closer)):
                    raise BadRow(_GONE)
                return self._answer(spec.wrapper[0], content, is_cut), not is_cut
            thought, closed, content = content.partition(closer)
            is_closed = bool(closed)
            content = (
                content.removeprefix(self._closing.strip().removeprefix(closer)) if self._chat.channels else content
            )
        else:
            is_closed = bool(content.strip())
        if thought.lstrip().startswith(opener):
            thought = thought.lstrip().removeprefix(opener)
            opening = opener
        else:
            opening = opener if thought[:1].isspace() else self._opening
        if not thought.strip():
            raise BadRow(_GONE)
        self._require_plain(thought)
        if is_opened:  # the prompt has the opener, and may have the white space after it
            opening = opening.removeprefix(opener)
            if self._chat.decode(prompt_ids[-1:])[-1:].isspace():
                thought = thought.lstrip("\n")
                opening = ""
        if not is_closed:
            return opening + thought, False
        closing = self._closing
        if is_verbatim or thought[-1].isspace():
            closing = closing.lstrip()
        if is_verbatim:
            closing = closing.rstrip()
        return opening + thought + self._answer(closing, content, is_cut), not is_cut and bool(content.strip())

    def _answer(self, before: str, content: str, is_cut: bool) -> str:
        """`before` ends with the wrapper's lead. White space that the text has kept overrules the template's."""
        lead, tail = self._chat.spec.wrapper
        bare = content
        if lead and content.lstrip().startswith(lead):
            bare = content.lstrip().removeprefix(lead)
            before = before.rstrip().removesuffix(lead.strip())
        if tail and content.rstrip().endswith(tail):
            bare = bare.rstrip().removesuffix(tail)
            tail = ""
        self._require_plain(bare)
        if content[:1].isspace():
            before = before.rstrip()
        return before + content + ("" if is_cut else tail)

    def _require_plain(self, text: str) -> None:
        if control := self._chat.controls.first_in(text):
            raise BadRow(f"its text holds {control}, which may have been that token or only its letters")

    def _rendered(self, has_next_turn: bool) -> str:
        """An exchange, from the end of its question on."""
        assert self._chat.template
        reply = {"role": "assistant", "content": _ANSWER}
        if self._chat.spec.markers:
            reply |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _THOUGHT)
        messages = [{"role": "user", "content": QUESTION}, reply]
        if has_next_turn:
            messages.append({"role": "user", "content": "Go on"})
        try:
            text = self._chat.template.text(messages, (), self._chat.spec.template_kwargs, prompt=False)
        except Unrenderable:
            return ""
        return text.partition(QUESTION)[2]
