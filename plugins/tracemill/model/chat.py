"""From messages to the prompt's ids, and from a reply's ids back to text."""

import re
import threading
from collections.abc import Sequence
from copy import copy
from functools import cached_property
from itertools import groupby

import msgspec
import numpy as np

from tracemill.errors import FatalError, UsageError
from tracemill.model import families, files, tokenizer
from tracemill.model.controls import Controls
from tracemill.model.history import History
from tracemill.model.markers import HARMONY, THINK
from tracemill.model.messages import Ids, Message, Tools
from tracemill.model.spec import Mode, ModelSpec, work_out_mode
from tracemill.model.split import Marker, Parts, split_channels, split_thought, unwrapped
from tracemill.model.template import Template, Unrenderable
from tracemill.model.tokenizer import ByteTable
from tracemill.recipe import Recipe


class Chat:
    def __init__(self, spec: ModelSpec, hub_token: str | None = None) -> None:
        folder = files.small_files(spec.tokenizer_path, spec.tokenizer_commit, hub_token)
        if files.tokenizer_digest(folder) != spec.parts["tokenizer"]:
            raise FatalError(f"The tokenizer in {folder} has changed since this run began. Start a new run.")
        self.family = families.named(spec.family)
        self._tokenizer = tokenizer.load_tokenizer(folder, spec.trust_remote_code)
        self._lock = threading.Lock()  # encoding resets state inside the Rust tokenizer
        self._set_mode(spec)

    def of(self, name: str) -> "Chat":
        """This chat in the mode of a source, or of a prompt."""
        if name not in self.spec.modes:
            return self
        if name not in self._modes:
            self._modes[name] = self.under(self.spec.of(name))
        return self._modes[name]

    def under(self, spec: ModelSpec) -> "Chat":
        """This chat with the same tokenizer, for the same model in another mode."""
        other = copy(self)
        other._bytes = self._bytes
        vars(other).pop("_markers", None)
        with self._lock:
            other._set_mode(spec)
        return other

    def work_out_mode(self, recipe: Recipe) -> Mode:
        """This model's mode under a recipe that differs from this chat's only in what it tells the template."""
        (keyed,) = self.spec.defaults.values()
        with self._lock:
            return work_out_mode(
                recipe,
                family=self.family,
                keyed=keyed,
                template=self.template,
                tokenizer=self._tokenizer,
                stop_ids=self.spec.stop_ids,
                sampling=self.spec.sampling,
            )

    def _set_mode(self, spec: ModelSpec) -> None:
        self.spec = spec
        self._modes: dict[str, Chat] = {}
        own = spec.markers or spec.silenced or ()
        markers = (*THINK, *own, *spec.wrapper, self.family.call_opener or "")
        self.controls = Controls(self._tokenizer, " ".join([spec.template or "", *markers]))
        # Replies are a series of channel messages rather than a thought, then an answer.
        self.channels = HARMONY in (spec.markers, self.family.markers)
        self.template = Template(self._tokenizer, spec.template, spec.date) if spec.template else None
        self.history = (
            History(self.template, spec.template_kwargs, self.family, self.channels, own) if self.template else None
        )

    def encode(self, text: str) -> list[int]:
        with self._lock:
            return tokenizer.encode(self._tokenizer, text)

    def decode(self, ids: Ids | Sequence[int]) -> str:
        array = np.ascontiguousarray(ids, np.int32)
        text = self._bytes.decode(array) if self._bytes else None
        return tokenizer.decode(self._tokenizer, array.tolist()) if text is None else text

    @cached_property
    def _bytes(self) -> ByteTable | None:
        with self._lock:
            return ByteTable.proven(self._tokenizer)

    def pieces(self, ids: Sequence[int]) -> list[tuple[str, bool]]:
        """The ids as runs of text, each with whether it is made of control tokens."""
        runs = groupby(ids, self.controls.id_set.__contains__)
        return [(self.decode(list(run)), is_control) for is_control, run in runs]

    def token_bytes(self) -> list[bytes]:
        """What each id adds to a text."""
        if self._bytes:
            return self._bytes.by_id
        tokens = self._tokenizer.get_vocab()
        lead = self.encode("a")[:1]  # at a text's start, a space is dropped
        skip = len(self.decode(lead))
        pieces = [b""] * (max(tokens.values()) + 1)
        for token, id_ in tokens.items():
            byte = re.fullmatch(r"<0x([0-9A-F]{2})>", token)
            pieces[id_] = bytes.fromhex(byte[1]) if byte else self.decode([*lead, id_])[skip:].encode()
        return pieces

    def render(self, messages: Sequence[Message], tools: Tools = ()) -> list[int]:
        """The prompt's ids, with all of the conversation in them. Without a Jinja template, the server renders."""
        assert self.history
        template, shaped = self.history.shaped(messages, tools)
        control = self.controls.first_said(messages, tools)
        with self._lock:
            if control:
                ids = self.controls.as_text(template, shaped, tools, self.spec.template_kwargs)
            else:
                ids = template.ids(shaped, tools, self.spec.template_kwargs)
        if ids is None:
            raise Unrenderable(f"it holds the control string {control}, which this tokenizer can't encode as text")
        if ids and max(ids) >= self.spec.vocab_size:  # such an id would kill the server
            raise Unrenderable(f"it gives id {max(ids)}, outside the model's vocabulary of {self.spec.vocab_size}")
        return ids

    def check_template(self) -> None:
        """Fail now if even a greeting gives no ids that the model can take."""
        try:
            if self.template:
                self.render([Message("user", "Hello")])
        except Unrenderable as error:
            raise UsageError(f"A simple prompt can't be rendered: {error}. Check the model's template.") from None

    def ends_with(self, ids: Ids | Sequence[int], text: str) -> bool:
        return self.decode(ids[-len(text.encode()) - 8 :]).rstrip().endswith(text.rstrip())

    def split(self, prompt_ids: Ids, output_ids: Ids, stopped: bool, tools: bool = False) -> Parts:
        ids = output_ids[:-1] if stopped else output_ids
        opener, closer, call = self._markers
        if call and not call.control and not tools:
            call = None  # mere text, where no tool was offered
        if self.channels:
            return split_channels(ids, self.controls.ids["<|message|>"], self.controls.ids["<|end|>"], self.decode)
        if opener is None or closer is None:
            parts = Parts("", self.decode(ids), calls=len(call.ends(ids, self.decode)) if call else 0)
        else:
            opened = self.ends_with(prompt_ids, opener.text)
            parts = split_thought(ids, opened, opener, closer, call, self.decode)
            if not opened and self.ends_with(prompt_ids, closer.text):
                parts = msgspec.structs.replace(parts, closed_by_prompt=True)
        return unwrapped(parts, *self.spec.wrapper) if any(self.spec.wrapper) else parts

    def split_again(self, message: Message) -> Message:
        """Split a turn of the model that was stored as text while its markers or its wrapper were not known."""
        thought = message.reasoning_content
        content = message.content
        if thought is None and self.spec.markers and self.spec.markers[1] in content:
            opener, closer = self.spec.markers
            thought, _, content = content.partition(closer)
            thought = thought.lstrip().removeprefix(opener).strip("\n")
            content = content.lstrip("\n")
        content = unwrapped(Parts("", content), *self.spec.wrapper).content
        return msgspec.structs.replace(message, reasoning_content=thought, content=content)

    @property
    def thought_closer(self) -> int | None:
        """The id that ends a thought, if a control token does."""
        if self.channels:
            return self.controls.ids["<|end|>"]
        closer = self._markers[1]
        return closer.control[1] if closer and closer.control else None

    @cached_property
    def _markers(self) -> tuple[Marker | None, ...]:
        """The thought's opener, its closer and a tool call's opener, each where the model has one."""

        def marker(text: str) -> Marker:
            control = self.controls.first_in(text)
            return Marker(text, self.encode(text), (control, self.controls.ids[control]) if control else None)

        texts = (*(self.spec.markers or (None, None)), self.family.call_opener)
        return tuple(marker(text) if text else None for text in texts)
