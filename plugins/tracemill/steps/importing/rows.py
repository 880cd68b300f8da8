"""From a file's rows to old replies, each with a mark that stands for its prompt."""

import hashlib
import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tracemill.digest import digest
from tracemill.errors import UsageError
from tracemill.model.chat import Chat
from tracemill.model.messages import Ids, Message, Tools
from tracemill.recipe import Source
from tracemill.sources.cells import structured
from tracemill.sources.formats.reader import Reader
from tracemill.sources.replies import Exchange, ReplyText, exchanges_in, finish_reason_in, reply_fields, text_in
from tracemill.sources.rows import BadRow, NotAPrompt, Row, Unreadable
from tracemill.sources.shapes.detect import Shapes
from tracemill.sources.shapes.messages import Flawed
from tracemill.sources.shapes.sglang_log import lacks_a_reply
from tracemill.steps.importing.pile import OldReply, Pile
from tracemill.steps.importing.sampling import sampling_in, stop_strings_in

log = logging.getLogger(__name__)

_LATER = ", or it follows a turn that was not imported"
_OTHER_IDS = f"its prompt's ids are not those that the recipe would send for any of its prompts{_LATER}"
_OTHER_MESSAGES = f"its messages are not those of any of the recipe's prompts{_LATER}"
_OTHER_ID = "it has no prompt, and its id is not that of exactly one source row with a single turn"
_NO_REPLY = "it has no reply"
_NEEDS_THE_FLAG = "is only text, which can't prove its ids. --retokenize takes it, and marks it as `retokenized`"
_OWN_ENDINGS = (None, "stop", "eos", "end_turn", "tool_calls")
# Replies so short come out equal by chance. Longer ones that are equal were saved twice.
_SHORT_TOKENS, _SHORT_CHARS = 16, 64


def mark_of_ids(prompt: Ids) -> str:
    return hashlib.sha256(prompt.tobytes()).hexdigest()[:32]


def mark_of_id(source_id: str) -> str:
    return digest("id", source_id)


def mark_of_messages(chat: Chat, messages: Sequence[Message], tools: Tools) -> str:
    """Without earlier turns' thoughts, which one tool keeps and another drops."""
    said = [chat.split_again(message) if message.role == "assistant" else message for message in messages]
    shown = [
        (
            message.role,
            message.content.strip(),
            [(call.name, structured(call.arguments)) for call in message.tool_calls],
        )
        for message in said
        if message.content.strip() or message.tool_calls
    ]
    return digest(shown, tools)


class RowReader:
    def __init__(self, chat: Chat, retokenize: bool) -> None:
        self._chat = chat
        self._retokenize = retokenize
        self._shapes = Shapes(Source(path="/replies"))
        self._stop_tokens = [chat.decode([id_]) for id_ in chat.spec.stop_ids]
        self.has_replies_by_id = False

    def read(self, path: Path, pile: Pile) -> None:
        has_replies = False
        draws = Counter[str]()
        reported = time.monotonic()
        try:
            for row in Reader().rows(path, path.name):
                if lacks_a_reply(row.values):
                    continue
                place = f"{path}, row {row.position}".encode(errors="replace").decode()
                reason = None
                try:
                    *earlier, (mark, last, until_matched) = self._replies(row)
                    for each in earlier:  # which another row may have as its last
                        pile.add(place, *each)
                    pile.add(place, mark, _numbered(last, mark, draws), until_matched)
                except (BadRow, NotAPrompt) as error:
                    reason = str(error)
                except UnicodeError:
                    reason = "it holds half of a character (a lone surrogate), or bytes that are not text"
                if reason:
                    pile.add_unusable(place, reason)
                if reason != _NO_REPLY and not row.problem:
                    has_replies = True
                if time.monotonic() - reported > 15:
                    reported = time.monotonic()
                    log.info("Read as far as %s", place)
        except Unreadable as error:
            raise UsageError(f"{path}: {error}.") from None
        if not has_replies:
            raise UsageError(
                f"{path} holds no replies. Expected `prompt_ids` with `output_ids`, `input_ids` with `loss_mask`, "
                "SGLang's request log, or replies as text, in `content` or at the end of `messages`."
            )
        pile.end_file()

    def _replies(self, row: Row) -> Iterator[tuple[str, OldReply, str]]:
        """Each with its mark, and with why it is left if no prompt has that mark."""
        if row.problem:
            raise BadRow(row.problem)
        fields = reply_fields(row.values)
        exchanges = exchanges_in(row.values)
        if exchanges is None:
            yield from self._texts(row.values, fields)
            return
        if not exchanges or not len(exchanges[-1].output):
            raise BadRow(_NO_REPLY)
        sampling = sampling_in(row.values)
        if len(exchanges) == 1:
            _require_whole(exchanges[0], fields)
        for given, output in exchanges:
            prompt = self._encoded(given, fields) if isinstance(given, str) else given
            ids = np.concatenate([prompt, output])
            if ids.min() < 0 or ids.max() >= self._chat.spec.vocab_size:
                raise BadRow("it has ids outside this model's vocabulary")
            reply = OldReply(output, prompt, is_retokenized=isinstance(given, str), sampling=sampling)
            yield mark_of_ids(prompt), reply, _OTHER_IDS

    def _encoded(self, prompt: str, fields: dict[str, Any]) -> Ids:
        if not self._retokenize:
            raise BadRow(f"its prompt {_NEEDS_THE_FLAG}")
        ids = self._chat.encode(prompt)
        if fields.get("prompt_tokens") != len(ids):
            raise BadRow("the server has made another number of ids from its prompt's text than this tokenizer does")
        return np.array(ids, np.int32)

    def _texts(self, values: dict[str, Any], fields: dict[str, Any]) -> Iterator[tuple[str, OldReply, str]]:
        text = text_in(values)
        if text.is_empty:
            raise BadRow(_NO_REPLY)
        if not self._retokenize:
            raise BadRow(f"it {_NEEDS_THE_FLAG}")
        ending = finish_reason_in(fields)
        if ending not in (*_OWN_ENDINGS, "length"):
            raise BadRow(f"it has ended with {str(ending)[:40]!r}")
        if ending != "length":
            self._require_its_own_end(values, fields)
        sampling = sampling_in(values)
        counted = fields.get("completion_tokens")
        last = OldReply(
            text,
            is_cut=ending == "length" if ending else None,
            tokens=self._tokens_in(text),
            counted=counted if isinstance(counted, int) else None,
            sampling=sampling,
        )
        if not self._shapes.has_a_prompt(values):
            row_id = self._shapes.row_id(values)
            if not row_id:
                raise BadRow("it has neither a prompt nor an id")
            self.has_replies_by_id = True
            yield mark_of_id(row_id), last, _OTHER_ID
            return
        found = self._shapes.read(values)
        asked = found.messages
        if asked and asked[-1].role == "assistant":
            asked = asked[:-1]
        for at, message in enumerate(asked):
            if isinstance(message, Flawed):
                raise BadRow(message.why)
            # A request's earlier turns are its context, and may be anyone's.
            if message.role == "assistant" and not found.call.is_request:
                earlier = ReplyText(message.content, message.reasoning_content or "", False, bool(message.tool_calls))
                mark = mark_of_messages(self._chat, asked[:at], found.tools)
                yield mark, OldReply(earlier, tokens=self._tokens_in(earlier), sampling=sampling), _OTHER_MESSAGES
        yield mark_of_messages(self._chat, asked, found.tools), last._replace(call=found.call), _OTHER_MESSAGES

    def _tokens_in(self, text: ReplyText) -> int:
        whole = text.reasoning + text.content
        whole.encode()  # raises on half of a character
        return len(self._chat.encode(whole))

    def _require_its_own_end(self, values: dict[str, Any], fields: dict[str, Any]) -> None:
        """A text gets a stop token, which the model never wrote if the server ended it at a stop string."""
        met = [stop for name in ("matched_stop", "stop_reason") if (stop := fields.get(name)) is not None]
        own = (*_OWN_ENDINGS, *self._stop_tokens, *self._chat.spec.stop_ids)
        if any(stop not in own for stop in met or stop_strings_in(values)):
            raise BadRow("a stop string or a limit may have ended it, and not the model")


def _numbered(reply: OldReply, mark: str, draws: Counter[str]) -> OldReply:
    """`draws` counts a file's short replies, each with its prompt."""
    output = reply.output
    said = output.reasoning + output.content if isinstance(output, ReplyText) else output.tolist()
    if len(said) > (_SHORT_CHARS if isinstance(said, str) else _SHORT_TOKENS):
        return reply
    key = digest(mark, said)
    draws[key] += 1
    return reply._replace(equals_before=draws[key] - 1)


def _require_whole(exchange: Exchange, fields: dict[str, Any]) -> None:
    ending = fields.get("finish_reason")
    if isinstance(ending, dict) and ending.get("matched") == "NaN happened":
        raise BadRow("the server has ended it on a NaN")
    # A log has only the last piece of an incremental stream, and old releases put the prompt's end before the ids.
    counted = fields.get("completion_tokens")
    if isinstance(counted, int) and counted not in (len(exchange.output), len(exchange.output) + 1):
        raise BadRow("its ids are not as many as the server has counted")
