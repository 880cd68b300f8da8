"""Prove a server right before the first chunk. What a server can't answer is "not checked", never "passed"."""

import asyncio
import logging
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path

from tracemill.client.backends.base import Backend
from tracemill.client.backends.faults import Absent, Corrupt, Disconnected, Fault, Refused, patiently
from tracemill.client.preflight.canaries import QUESTIONS, Canaries, Finding
from tracemill.client.preflight.scoring import Calibration, calibrate
from tracemill.client.preflight.speculation import prove_sampling
from tracemill.client.receiver import Receiver
from tracemill.client.rendering import calls_unparsed, render_on_server, tool_parser
from tracemill.dataset.runs.progress import progress_log
from tracemill.dataset.sessions import LEAST_TOLERANCE, REPLAY, TOOL_PARSER, PreflightCheck, ServerInfo
from tracemill.errors import FatalError
from tracemill.launch.plan.flags import unsafe
from tracemill.model.chat import Chat
from tracemill.model.messages import Message, openai_message
from tracemill.model.spec import has_penalties
from tracemill.model.template import Unrenderable
from tracemill.model.tokenizer import AWKWARD_TEXTS
from tracemill.recipe import Recipe

log = logging.getLogger(__name__)

_OLDEST_SGLANG = "0.5.5"  # earlier releases put some of the prompt's ids before a reply's
_SPECULATES_EXACTLY = "1.0.1"
_PROBE_TOKENS = 32
_REPORT_SECONDS = 15


class Preflight:
    """After `run`, `takes_seeds`, `tolerance`, `calibration` and `receiver` hold what it has found out."""

    def __init__(self, backend: Backend, info: ServerInfo, chat: Chat, recipe: Recipe, *, has_tools: bool) -> None:
        self._backend = backend
        self._info = info
        self._chat = chat
        self._spec = chat.spec
        self._recipe = recipe
        self._has_tools = has_tools  # some prompts offer tools
        flags = info.flags or {}
        # On a GPU, one seeded request moves the whole batch to a slower sampler, and still isn't repeatable.
        # A speculating server uses the seed for a request's first token alone.
        is_plain_cpu = flags.get("device") == "cpu" and not flags.get("speculative_algorithm")
        self.takes_seeds = bool(flags.get("enable_deterministic_inference")) or is_plain_cpu
        self.tolerance = LEAST_TOLERANCE
        self.calibration: Calibration | None = None
        self.receiver = Receiver(backend, recipe.server.hang_timeout)
        self._canary = Canaries(self.receiver, chat, recipe, room=info.room, seeded=self.takes_seeds)

    async def run(self) -> list[PreflightCheck]:
        """Stops at the first failure, since sending another model's ids could kill the server."""
        checks, behind = [], []
        for role, side in self._backend.sides:
            of_side = Preflight(side, await patiently(side.describe), self._chat, self._recipe, has_tools=False)
            behind += [(f"{role} {name}", check) for name, check in of_side._without_generating()]
        every: Sequence[tuple[str, Callable[[], Awaitable[Finding]]]] = (
            *(behind or self._without_generating()),
            ("thinking", partial(self._thinking, self._chat)),
            *((f"thinking in {label}", partial(self._thinking, self._chat.of(label))) for label in self._spec.modes),
            ("canaries", self._canaries),
            ("sampling", self._sampling),
            ("chat endpoint", self._chat_endpoint),
            (REPLAY, self._replay),
            (TOOL_PARSER, self._tool_parser),
        )
        for name, check in every:
            checks.append(await _shown(name, check))
            if checks[-1].status == "failed":
                break
        return checks

    def _without_generating(self) -> list[tuple[str, Callable[[], Awaitable[Finding]]]]:
        """The checks that a prefill or a decode server can answer by itself."""
        return [
            ("model", self._model),
            ("flags", self._flags),
            ("tokenizer", self._tokenizer),
            ("rendering", self._rendering),
        ]

    @property
    def _probe_tokens(self) -> int:
        return min(_PROBE_TOKENS, max(self._canary.affordable // 2, 8))

    def _is_before(self, sglang: str) -> bool:
        """A build from source without tags calls itself 0.0.0."""
        release = _release(self._info.version)
        return self._info.backend == "sglang" and any(release) and release < _release(sglang)

    async def _model(self) -> Finding:
        info, spec, server = self._info, self._spec, self._recipe.server
        if not info.names:
            return "not checked", "the server does not name its model"
        if info.model_type and spec.model_type and info.model_type != spec.model_type:
            return "failed", f"it serves a {info.model_type} model, and {spec.path} is {spec.model_type}"
        launched = server.launch and (server.launch.model_path or server.launch.args.get("served_model_name"))
        expected = [server.served_model] if server.served_model else [spec.path, *filter(None, [launched])]
        if not any(_model_name(name) == _model_name(str(ours)) for name in info.names for ours in expected):
            return "failed", (
                f"it serves {info.names[0]}, not {expected[0]}. If that is the same model under another name, "
                f"set server.served_model: {info.names[0]}"
            )
        return "passed", info.names[-1]

    async def _flags(self) -> Finding:
        flags = self._info.flags
        if self._is_before(_OLDEST_SGLANG):
            return "failed", f"it is SGLang {self._info.version}. Upgrade it to {_OLDEST_SGLANG} or later"
        if flags is None:
            return "not checked", "the server does not show its flags"
        if reason := unsafe(flags):
            return "failed", f"{reason}. Restart the server without it"
        if flags.get("quantization") and not self._recipe.server.launch and not self._recipe.model.weights_id:
            return "warning", (
                f"it runs with quantization {flags['quantization']}. A drafter should be trained on the model "
                "as it will be served. If that is this one, say so with a label in model.weights_id"
            )
        return "passed", "no unsafe flag is in force"

    async def _tokenizer(self) -> Finding:
        for text in (*AWKWARD_TEXTS, *(self._spec.markers or ())):
            theirs = await patiently(partial(self._backend.tokenize, text))
            if theirs is None:
                return "not checked", "the server does not answer /tokenize"
            if (ours := self._chat.encode(text)) != theirs:
                return "failed", (
                    f"{text!r} is {ours} here and {theirs} on the server. Give both the same tokenizer files "
                    "(model.tokenizer, model.revision), and try another transformers release on the server"
                )
        return "passed", "same ids on awkward text"

    async def _rendering(self) -> Finding:
        if self._spec.own_template:
            return "not checked", "the recipe has its own template, which the server does not need"
        messages = [Message("system", "Be brief."), Message("user", " ".join(AWKWARD_TEXTS).strip())]
        shaped = [openai_message(message) for message in messages]
        try:
            theirs = await patiently(lambda: self._backend.render(shaped, (), self._spec.template_kwargs))
        except Disconnected:
            raise
        except (Fault, Refused) as error:
            if self._spec.template is None:
                return "failed", (
                    f"the model has no Jinja template, and the server can't render for it ({error}). Attach to "
                    "SGLang itself rather than to a router, or set model.chat_template"
                )
            return "not checked", "the server does not render messages at /tokenize"
        if self._spec.template is None:
            return "not checked", "the model has no Jinja template, so the server renders every prompt"
        try:
            ours = self._chat.render(messages)
        except Unrenderable:
            return "not checked", "the template takes no system message"
        # The server writes today's date where we write the data set's.
        texts = [self._chat.decode(ids) for ids in (ours, theirs)]
        if ours == theirs or (self._spec.date and _undated(texts[0]) == _undated(texts[1])):
            return "passed", "same ids for a conversation"
        at = next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), len(theirs))
        here, there = (self._chat.decode(ids[max(0, at - 3) : at + 12]) for ids in (ours, theirs))
        if self._backend.abilities.renders_harmony and self._chat.channels:
            return "warning", (
                f"the prompt has {here!r} here and {there!r} on the server. vLLM renders gpt-oss with Harmony rather "
                "than its template; it is sent our ids, so capture is exact all the same"
            )
        return "failed", (
            f"the prompt has {here!r} here and {there!r} on the server. Use the same model revision on both, "
            "or set model.chat_template to the template that you mean"
        )

    async def _thinking(self, chat: Chat) -> Finding:
        markers, silenced = chat.spec.markers, chat.spec.silenced
        if markers is None and silenced is None:
            return "not checked", "no reasoning is expected"
        ids = await self._prompt(QUESTIONS[0], chat)
        ending = f"the prompt ends in {chat.decode(ids[-8:])!r}"
        if markers and chat.ends_with(ids, markers[1]):
            return "failed", f"{ending}, a closed thought. Set the thinking switch in model.template_kwargs"
        if silenced and chat.ends_with(ids, silenced[0]):
            return "failed", f"{ending}, an open thought, though thinking is to be off. Remove that setting"
        return "passed", ending

    async def _canaries(self) -> Finding:
        try:
            finding = await self._canary.run([await self._prompt(question) for question in QUESTIONS])
            if self._backend.abilities.may_be_deterministic and self._info.flags is None:
                self.takes_seeds = await self._repeats_itself()
        except (Refused, Absent, FatalError) as error:
            return "failed", f"a simple prompt failed: {error}"
        except Corrupt as error:  # a router may hide the release
            return "failed", f"{error}, try after try. If it is SGLang before {_OLDEST_SGLANG}, upgrade it"
        return finding

    async def _repeats_itself(self) -> bool:
        """A router hides its servers' flags, and deterministic inference gives all unseeded requests one seed."""
        ids, wild = await self._prompt(QUESTIONS[0]), {"temperature": 5, "top_p": 1, "top_k": 50}
        first, second = [(await self._canary.ask(ids, _PROBE_TOKENS, **wild)).output_ids.tolist() for _ in range(2)]
        return bool(first == second)

    async def _sampling(self) -> Finding:
        """The replay proof can't show this, since a greedy reply has the right logprobs too."""
        flags = self._info.flags
        if flags and not flags.get("speculative_algorithm") and not self._backend.abilities.hides_servers:
            return "passed", "it does not speculate"
        if flags and flags.get("speculative_algorithm") and (why := self._inexact_when_speculating()):
            return "failed", f"{why}. Restart it without speculative decoding"
        if all(mode.sampling["temperature"] == 0 for mode in self._spec.in_every_mode):
            return "not checked", "the recipe's temperature is 0"
        try:
            return await prove_sampling(self._backend, self._chat, seeded=self.takes_seeds)
        except Refused as error:
            return "failed", f"it may speculate, and refuses the requests that would show that it samples ({error})"

    def _inexact_when_speculating(self) -> str | None:
        samplings = [mode.sampling for mode in self._spec.in_every_mode]
        if any(sampling["min_p"] for sampling in samplings):  # which some releases refuse, and the others ignore
            return "SGLang can't speculate with min_p"
        if any(map(has_penalties, samplings)) and self._is_before(_SPECULATES_EXACTLY):
            return f"before {_SPECULATES_EXACTLY}, SGLang applies penalties only roughly when it speculates"
        return None

    async def _chat_endpoint(self) -> Finding:
        if self._spec.markers is None or not self._spec.must_think:
            return "not checked", "no reasoning is expected"
        if self._spec.own_template:
            return "not checked", "the chat endpoint does not use the recipe's template"
        body = {
            "model": self._info.names[-1] if self._info.names else self._spec.path,
            "messages": [{"role": "user", "content": QUESTIONS[0]}],
            "max_tokens": self._probe_tokens,
            "chat_template_kwargs": self._spec.template_kwargs,
        }
        try:
            message = await self._backend.chat(body)
        except (Fault, Refused) as error:
            return "not checked", f"/v1/chat/completions did not answer ({error})"
        for name in ("reasoning_content", "reasoning"):
            if message.get(name):
                return "passed", f"it returns reasoning in {name}"
        return "warning", (
            "it leaves reasoning in content, as it does without --reasoning-parser. Capture does not depend on "
            "this, but other clients of the server do"
        )

    async def _replay(self) -> Finding:
        """Whether the logprobs that this server returns with a reply can be reproduced by scoring it."""
        settings = self._recipe.validation.replay
        samplings = [each.sampling for each in self._spec.in_every_mode if not has_penalties(each.sampling)]
        # Only the proof needs a hot calibration, and vLLM would refuse its temperature.
        hot = self._backend.abilities.replays and any(each["temperature"] not in (0, 1) for each in samplings)
        ids = await self._prompt(QUESTIONS[0])

        async def calibrated(hot: bool) -> Calibration | None:
            tokens, size = self._probe_tokens, self._spec.vocab_size
            return await patiently(lambda: calibrate(self._backend, ids, hot, tokens, size))

        try:
            found = await calibrated(hot)
            is_scaled = bool(found and hot and found.intact > 1)
            # Comparing it with other servers needs the calibration even where the proof can't be had.
            self.calibration = await calibrated(hot=False) if is_scaled else found
        except Disconnected:
            raise
        except (Fault, Refused) as error:
            return "not checked", f"the server can't score ids ({error})"
        if not settings.rows or not self._backend.abilities.replays:
            return "not checked", "it needs SGLang, and validate.replay.rows above 0"
        if not samplings:
            return "not checked", "sampling penalties change the logprobs"
        if found is None:
            return "not checked", "the server returns no logprobs"
        if is_scaled:
            return (
                "not checked",
                "its logprobs are scaled by temperature; start it with SGLANG_RETURN_ORIGINAL_LOGPROB=1",
            )
        figures = f"intact replies score {found.intact:.2g} off, damaged ones {found.damaged:.2g}"
        if not found.tells_apart and not settings.tolerance:
            return "not checked", f"{figures}, so the proof can't tell them apart on this server"
        self.tolerance = settings.tolerance or found.tolerance
        return "passed" if found.intact <= self.tolerance else "warning", f"{figures}; tolerance {self.tolerance:.2g}"

    async def _tool_parser(self) -> Finding:
        consequence = "so any tool call will count as tool_call_invalid"
        parser = tool_parser(self._backend, self._chat.family, self._info)
        if parser is None:
            if self._has_tools:
                return "warning", f"the server has none, {consequence}. Use SGLang, started with --tool-call-parser"
            return "not checked", "the server has none, and no prompt has tools"
        if why := await calls_unparsed(self._backend, parser):
            return "warning", f"it can't parse calls with {parser} ({why}), {consequence}"
        return "passed", parser

    async def _prompt(self, question: str, mode: Chat | None = None) -> list[int]:
        messages, chat = [Message("user", question)], mode or self._chat
        if self._spec.template is None:
            return await patiently(lambda: render_on_server(self._backend, chat, messages))
        return chat.render(messages)


async def _shown(name: str, check: Callable[[], Awaitable[Finding]]) -> PreflightCheck:
    """Run a check, and say so while it takes long."""
    began, task = time.monotonic(), asyncio.ensure_future(check())
    try:
        while not (await asyncio.wait([task], timeout=_REPORT_SECONDS))[0]:
            progress_log.info("  %-13s running (%.0f s)", name, time.monotonic() - began)
    finally:
        task.cancel()
    found = PreflightCheck(name, *task.result())
    show(found)
    return found


def show(check: PreflightCheck) -> None:
    """Log a check, unless it has failed: that becomes an error."""
    if check.status != "failed":
        level = logging.WARNING if check.status == "warning" else logging.INFO
        log.log(level, "  %-13s %s: %s", check.name, check.status, check.detail)


def _model_name(path: str) -> str:
    """The model's own name, whether from a Hub id, a folder or a path into the Hub's cache."""
    parts = Path(path).parts
    cached = next((part for part in parts if part.startswith("models--")), None)
    return (cached.rpartition("--")[2] if cached else Path(path).name).lower()


def _release(version: str | None) -> tuple[int, ...]:
    found = re.match(r"(\d+)\.(\d+)\.(\d+)", version or "")
    return tuple(map(int, found.groups())) if found else ()


def _undated(text: str) -> str:
    return re.sub(r"\d{4}-\d\d-\d\d|\d\d? [A-Z][a-z]+ \d{4}|[A-Z][a-z]+ \d\d?, \d{4}", "", text)
