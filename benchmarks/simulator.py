"""A simulated inference server: slots of one fixed speed, and a first-come queue. Run it as a module.

A prompt says `#N#` to get a reply of N tokens, and `#0#` for one that loops. Streams are cumulative, as SGLang's are by
default, and a reply can be continued from its ids. A slot passes to the next request at the moment when it should be
free, so the slots' busy time is exact however late this process wakes. /timeline returns those times, /finished the
tokens of the sound replies so far, and /crash breaks every request's connection.
"""

import asyncio
import json
import logging
import re
import resource
import socket
import sys
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.http_exceptions import BadHttpMessage
from tokenizers import Tokenizer

from benchmarks.replies import LOOP_TOKENS, Replies

_UNASKED = 16  # tokens for a prompt that states no length, such as preflight's. These book no slot.


class Slots:
    def __init__(self, count: int) -> None:
        self._free = count
        self._queue: deque[asyncio.Future[float]] = deque()
        self.timeline: list[tuple[float, float]] = []
        self.held = 0

    @asynccontextmanager
    async def booked(self, seconds: float) -> AsyncIterator[float]:
        """Yields when the slot was taken. Leaving early frees it early."""
        start, self.held = time.time(), self.held + 1
        try:
            if self._free:
                self._free -= 1
            else:
                self._queue.append(turn := asyncio.get_running_loop().create_future())
                try:
                    start = max(start, await turn)
                except asyncio.CancelledError:
                    if not turn.cancelled():
                        self._pass_on(turn.result())
                    raise
            try:
                yield start
            finally:
                self.timeline.append((start, end := min(start + seconds, time.time())))
                self._pass_on(end)
        finally:
            self.held -= 1

    def _pass_on(self, since: float) -> None:
        while self._queue:
            if not (turn := self._queue.popleft()).done():
                return turn.set_result(since)
        self._free += 1
        return None


class Simulator:
    def __init__(self, model: str, slots: int, speed: float, lacks: list[str]) -> None:
        self._model, self._count, self._speed, self._lacks = model, slots, speed, lacks
        self._tokenizer = Tokenizer.from_file(str(Path(model, "tokenizer.json")))
        self._replies, self._mark = Replies(self._tokenizer), self._tokenizer.token_to_id("Ġ#")
        self._opening = self._tokenizer.encode("<think>\n").ids
        self._slots, self._started, self._finished = Slots(slots), time.time(), 0
        self._open: dict[int, web.BaseRequest] = {}

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        body = msgspec.json.decode(await request.read() or b"{}")
        if request.path in ("/generate", "/v1/chat/completions"):
            self._open[id(request)] = request
            try:
                return await (self._generate(request, body) if request.path == "/generate" else self._chat(body))
            finally:
                del self._open[id(request)]
        if request.path == "/crash":
            self._started = time.time()
            for transport in filter(None, [each.transport for each in self._open.values()]):
                transport.abort()
            return _json({})
        answer = None if request.path in self._lacks else self._about(request.path, body)
        return web.Response(status=404) if answer is None else _json(answer)

    def _about(self, path: str, body: dict[str, Any]) -> Any:
        running = min(self._slots.held, self._count)
        load = {"num_running_reqs": running, "num_waiting_reqs": self._slots.held - running}
        load |= {"max_running_requests": self._count, "num_used_tokens": time.time_ns()}
        if path == "/tokenize" and "prompt" in body:
            return {"tokens": self._tokenizer.encode(body["prompt"], add_special_tokens=False).ids}
        return {
            "/health": {},
            "/health_generate": {},
            "/v1/models": {"data": [{"id": self._model, "max_model_len": 32768}]},
            "/server_info": {"model_path": self._model},
            "/model_info": {"model_path": self._model},
            "/v1/loads": {"process_start_time": self._started, "loads": [load]},
            "/timeline": self._slots.timeline,
            "/finished": self._finished,
        }.get(path)

    @asynccontextmanager
    async def _serving(self, asked: int | None, tokens: int) -> AsyncIterator[float]:
        if asked is None:
            yield time.time()
            return
        async with self._slots.booked(tokens / self._speed) as start:
            yield start
        self._finished += asked * (asked != LOOP_TOKENS)

    async def _generate(self, request: web.BaseRequest, body: dict[str, Any]) -> web.StreamResponse:
        prompt, sampling = body["input_ids"], body["sampling_params"]
        if sampling["max_new_tokens"] == 0:
            return _json({"meta_info": {"input_token_logprobs": [[-1.0, id_, None] for id_ in prompt]}})
        at = prompt.index(self._mark) if self._mark in prompt[:20] else 0
        asked = _length_asked(self._tokenizer.decode(prompt[at : at + 8]))
        begins = prompt.index(self._opening[0]) + len(self._opening) if asked else len(prompt)
        seed, given, length = str(prompt[:begins]).encode(), len(prompt) - begins, asked or _UNASKED
        tokens = min(length - given, sampling["max_new_tokens"])

        def answer(made: int) -> bytes:
            ids, text = self._replies.part(seed, length, given, given + made)
            ending = {"type": "stop", "matched": self._replies.stop} if given + made == length else {"type": "length"}
            meta: dict[str, Any] = {"finish_reason": ending if made == tokens else None, "prompt_tokens": len(prompt)}
            meta |= {"completion_tokens": made}
            if body.get("return_logprob"):
                meta["output_token_logprobs"] = [[-1.0, id_, None] for id_ in json.loads(bytes(ids))]
            return msgspec.json.encode({"text": text, "output_ids": ids, "meta_info": meta})

        if not body.get("stream"):
            async with self._serving(asked, tokens) as start:
                await _until(start + tokens / self._speed)
            return web.Response(body=answer(tokens), content_type="application/json")
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        with suppress(ConnectionError):
            await stream.prepare(request)
            async with self._serving(asked, tokens) as start:
                for made in range(1, tokens, sampling.get("stream_interval", 1)):
                    await _until(start + made / self._speed)
                    if made == 1 or time.time() < start + tokens / self._speed:  # SGLang too skips what is overtaken
                        await stream.write(b"data: %s\n\n" % answer(made))
                await _until(start + tokens / self._speed)
            await stream.write_eof(b"data: %s\n\ndata: [DONE]\n\n" % answer(tokens))
        return stream

    async def _chat(self, body: dict[str, Any]) -> web.Response:
        question = body["messages"][-1]["content"]
        length = (asked := _length_asked(question)) or _UNASKED
        tokens = min(length, body.get("max_tokens") or body.get("max_completion_tokens") or length)
        async with self._serving(asked, tokens) as start:
            await _until(start + tokens / self._speed)
        ids, text = self._replies.part(question.encode(), length, 0, tokens)
        prompt = self._tokenizer.encode(question).ids
        choice = {
            "message": {"role": "assistant", "content": text},
            "finish_reason": "stop" if tokens == length else "length",
        }
        usage = {"prompt_tokens": len(prompt), "completion_tokens": tokens, "total_tokens": len(prompt) + tokens}
        if body.get("return_token_ids"):
            return _json({"choices": [choice | {"token_ids": ids}], "usage": usage, "prompt_token_ids": prompt})
        return _json({"choices": [choice], "usage": usage})


def _length_asked(prompt: str) -> int | None:
    return int(asked[1]) or LOOP_TOKENS if (asked := re.search(r"#(\d+)#", prompt)) else None


async def _until(moment: float) -> None:
    if (seconds := moment - time.time()) > 0:
        await asyncio.sleep(seconds)


def _json(answer: Any) -> web.Response:
    return web.Response(body=msgspec.json.encode(answer), content_type="application/json")


def _is_no_probe(record: logging.LogRecord) -> bool:
    """Routers try gRPC on a new worker, which aiohttp reports with a traceback."""
    return not (record.exc_info and isinstance(record.exc_info[1], BadHttpMessage))


async def serve(model: str, slots: int, speed: float, lacks: list[str], port: int = 0) -> None:
    """Prints its port, and serves until it is ended."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    logging.getLogger("aiohttp.server").addFilter(_is_no_probe)
    server = web.Server(Simulator(model, slots, speed, lacks).handle, access_log=None, handler_cancellation=True)
    listener = socket.create_server(("127.0.0.1", port), backlog=4096)
    async with await asyncio.get_running_loop().create_server(server, sock=listener, backlog=4096) as serving:
        print(listener.getsockname()[1], flush=True)
        await serving.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]), sys.argv[4:]))
