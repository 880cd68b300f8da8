"""A simulated inference server: slots of one fixed speed, and a first-come queue. Run it as a module.

A prompt says `#N#` to get a reply of N tokens, and `#0#` for one that loops. Streams are cumulative, as SGLang's are by
default, and a reply can be continued from its ids. A slot passes to the next request at the moment when it should be
free, so the slots' busy time is exact however late this process wakes.

Four paths are for the benchmarks: /timeline tells when each request held a slot, /queue how long the queue was as each
request arrived, and /finished the tokens of the sound replies so far. /crash breaks every request's connection.
"""

import argparse
import asyncio
import json
import logging
import random
import re
import resource
import socket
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

_UNASKED_TOKENS = 16  # for a prompt that states no length, such as preflight's. Such a prompt books no slot.


class Slots:
    def __init__(self, count: int) -> None:
        self.count = count
        self.timeline: list[tuple[float, float]] = []
        self.queue_lengths: list[int] = []
        self._free = count
        self._requests = 0  # running or waiting
        self._queue: deque[asyncio.Future[float]] = deque()

    @property
    def running(self) -> int:
        return min(self._requests, self.count)

    @property
    def waiting(self) -> int:
        return self._requests - self.running

    @asynccontextmanager
    async def booked(self, seconds: float) -> AsyncIterator[float]:
        """Hold a slot, and yield the time at which it was taken. Leaving early frees it early."""
        self._requests += 1
        self.queue_lengths.append(self.waiting)
        try:
            start = await self._take()
            try:
                yield start
            finally:
                end = min(start + seconds, time.time())
                self.timeline.append((start, end))
                self._pass_on(end)
        finally:
            self._requests -= 1

    async def _take(self) -> float:
        arrived = time.time()
        if self._free:
            self._free -= 1
            return arrived
        turn: asyncio.Future[float] = asyncio.get_running_loop().create_future()
        self._queue.append(turn)
        try:
            return max(arrived, await turn)
        except asyncio.CancelledError:
            if not turn.cancelled():  # the slot came just as the client left
                self._pass_on(turn.result())
            raise

    def _pass_on(self, free_since: float) -> None:
        while self._queue:
            turn = self._queue.popleft()
            if not turn.done():
                turn.set_result(free_since)
                return
        self._free += 1


class Simulator:
    def __init__(self, model: str, *, slots: int, speed: float, reports_load: bool = True) -> None:
        self._model = model
        self._slots = Slots(slots)
        self._speed = speed
        self._reports_load = reports_load
        self._tokenizer = Tokenizer.from_file(str(Path(model, "tokenizer.json")))
        self._replies = Replies(self._tokenizer)
        self._length_mark = self._tokenizer.token_to_id("Ġ#")
        self._opening = self._tokenizer.encode("<think>\n").ids
        self._started = time.time()
        self._finished_tokens = 0
        self._open_requests: dict[int, web.BaseRequest] = {}

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        body = msgspec.json.decode(await request.read() or b"{}")
        if request.path == "/crash":
            self._crash()
            return _json({})
        if request.path not in ("/generate", "/v1/chat/completions"):
            return self._about(request.path, body)
        self._open_requests[id(request)] = request
        try:
            if request.path == "/generate":
                return await self._generate(request, body)
            return await self._chat(body)
        finally:
            del self._open_requests[id(request)]

    def _crash(self) -> None:
        self._started = time.time()
        for request in self._open_requests.values():
            if request.transport:
                request.transport.abort()

    def _about(self, path: str, body: dict[str, Any]) -> web.Response:
        if path == "/tokenize" and "prompt" in body:
            return _json({"tokens": self._tokenizer.encode(body["prompt"], add_special_tokens=False).ids})
        if path == "/v1/loads" and self._reports_load:
            load = {
                "num_running_reqs": self._slots.running,
                "num_waiting_reqs": self._slots.waiting,
                "max_running_requests": self._slots.count,
                "num_used_tokens": time.time_ns(),  # a number that stood still would look like a hang
            }
            return _json({"process_start_time": self._started, "loads": [load]})
        answers = {
            "/health": {},
            "/health_generate": {},
            "/v1/models": {"data": [{"id": self._model, "max_model_len": 32768}]},
            "/server_info": {"model_path": self._model},
            "/model_info": {"model_path": self._model},
            "/timeline": self._slots.timeline,
            "/queue": self._slots.queue_lengths,
            "/finished": self._finished_tokens,
        }
        if path not in answers:
            return web.Response(status=404)
        return _json(answers[path])

    @asynccontextmanager
    async def _serving(self, asked: int | None, tokens: int) -> AsyncIterator[float]:
        """Yield when the work on `tokens` began, and end when they are all made."""
        seconds = tokens / self._speed
        if asked is None:
            start = time.time()
            yield start
            await _sleep_until(start + seconds)
            return
        async with self._slots.booked(seconds) as start:
            yield start
            await _sleep_until(start + seconds)
        if asked != LOOP_TOKENS:
            self._finished_tokens += asked

    async def _make(self, asked: int | None, tokens: int) -> None:
        async with self._serving(asked, tokens):
            pass

    async def _generate(self, request: web.BaseRequest, body: dict[str, Any]) -> web.StreamResponse:
        prompt = body["input_ids"]
        sampling = body["sampling_params"]
        if sampling["max_new_tokens"] == 0:
            return _json({"meta_info": {"input_token_logprobs": _logprobs(prompt)}})
        if sampling.get("ignore_eos"):  # preflight's test that the server samples
            ids = [random.randrange(4) if sampling["temperature"] else 0 for _ in range(sampling["max_new_tokens"])]
            counts = {"prompt_tokens": len(prompt), "completion_tokens": len(ids)}
            return _json({"output_ids": ids, "meta_info": {"finish_reason": {"type": "length"}, **counts}})
        asked = self._length_asked_in(prompt)
        length = asked or _UNASKED_TOKENS
        reply_begins = prompt.index(self._opening[0]) + len(self._opening) if asked else len(prompt)
        seed = str(prompt[:reply_begins]).encode()
        given = len(prompt) - reply_begins  # of a reply that is being continued
        tokens = min(length - given, sampling["max_new_tokens"])

        def answer(made: int) -> bytes:
            part = self._replies.part(seed, length, first=given, last=given + made)
            meta: dict[str, Any] = {"finish_reason": None, "prompt_tokens": len(prompt), "completion_tokens": made}
            if given + made == length:
                meta["finish_reason"] = {"type": "stop", "matched": self._replies.stop_id}
            elif made == tokens:
                meta["finish_reason"] = {"type": "length"}
            if body.get("return_logprob"):
                meta["output_token_logprobs"] = _logprobs(json.loads(bytes(part.ids)))
            return msgspec.json.encode({"text": part.text, "output_ids": part.ids, "meta_info": meta})

        if not body.get("stream"):
            await self._make(asked, tokens)
            return web.Response(body=answer(tokens), content_type="application/json")
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        with suppress(ConnectionError):
            await stream.prepare(request)
            async with self._serving(asked, tokens) as start:
                for made in range(1, tokens, sampling.get("stream_interval", 1)):
                    await _sleep_until(start + made / self._speed)
                    if made == 1 or time.time() < start + tokens / self._speed:  # SGLang too skips what is overtaken
                        await stream.write(b"data: %s\n\n" % answer(made))
            await stream.write_eof(b"data: %s\n\ndata: [DONE]\n\n" % answer(tokens))
        return stream

    def _length_asked_in(self, prompt: list[int]) -> int | None:
        if self._length_mark not in prompt[:20]:
            return None
        at = prompt.index(self._length_mark)
        return _length_asked(self._tokenizer.decode(prompt[at : at + 8]))

    async def _chat(self, body: dict[str, Any]) -> web.Response:
        question = body["messages"][-1]["content"]
        asked = _length_asked(question)
        length = asked or _UNASKED_TOKENS
        tokens = min(length, body.get("max_tokens") or body.get("max_completion_tokens") or length)
        await self._make(asked, tokens)
        part = self._replies.part(question.encode(), length, first=0, last=tokens)
        prompt = self._tokenizer.encode(question).ids
        choice: dict[str, Any] = {
            "message": {"role": "assistant", "content": part.text},
            "finish_reason": "stop" if tokens == length else "length",
        }
        usage = {"prompt_tokens": len(prompt), "completion_tokens": tokens, "total_tokens": len(prompt) + tokens}
        answer: dict[str, Any] = {"choices": [choice], "usage": usage}
        if body.get("return_token_ids"):
            choice["token_ids"] = part.ids
            answer["prompt_token_ids"] = prompt
        return _json(answer)


def _length_asked(prompt: str) -> int | None:
    match = re.search(r"#(\d+)#", prompt)
    if not match:
        return None
    return int(match[1]) or LOOP_TOKENS


def _logprobs(ids: list[int]) -> list[list[Any]]:
    return [[-1.0, id_, None] for id_ in ids]


async def _sleep_until(moment: float) -> None:
    seconds = moment - time.time()
    if seconds > 0:
        await asyncio.sleep(seconds)


def _json(answer: Any) -> web.Response:
    return web.Response(body=msgspec.json.encode(answer), content_type="application/json")


def _is_no_probe(record: logging.LogRecord) -> bool:
    """Routers try gRPC on a new worker, which aiohttp reports with a traceback."""
    return not (record.exc_info and isinstance(record.exc_info[1], BadHttpMessage))


async def serve(simulator: Simulator, port: int = 0) -> None:
    """Print the port, and serve until the process is ended."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    logging.getLogger("aiohttp.server").addFilter(_is_no_probe)
    server = web.Server(simulator.handle, access_log=None, handler_cancellation=True)
    listener = socket.create_server(("127.0.0.1", port), backlog=4096)
    async with await asyncio.get_running_loop().create_server(server, sock=listener, backlog=4096) as serving:
        print(listener.getsockname()[1], flush=True)
        await serving.serve_forever()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the model's folder")
    parser.add_argument("--slots", type=int, required=True)
    parser.add_argument("--speed", type=float, required=True, help="tokens a second in each slot")
    parser.add_argument("--hide-load", action="store_true", help="answer /v1/loads with 404, as a router does")
    flags = parser.parse_args()
    simulator = Simulator(flags.model, slots=flags.slots, speed=flags.speed, reports_load=not flags.hide_load)
    asyncio.run(serve(simulator))


if __name__ == "__main__":
    main()
