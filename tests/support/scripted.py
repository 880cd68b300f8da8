"""A scripted stand-in for SGLang, for speed and faults. tests/e2e/test_contract.py holds it to the real one.

A word in square brackets in the prompt chooses the reply: see REPLIES and `_generate`.
"""

import asyncio
import json
import os
import random
import re
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from aiohttp import web

from tests.support.batcher import Batcher, Job
from tests.support.quick_tokenizer import QuickTokenizer

REPLIES = {
    "": "Let me think, take {n}.\n</think>\n\nThe answer is {n}.",
    "unclosed": "Let me think, take {n}, and never stop.",
    "empty": "\n</think>\n\nThe answer is {n}.",
    "noanswer": "Let me think, take {n}.\n</think>\n\n",
    "stray": "Let me think, take {n}.\n</think>\n\nThe answer is {n}.</think>",
    "long": "Let me think, take {n}: " + " ".join(str(n * n) for n in range(150)) + "\n</think>\n\nDone.",
    "loop": "Take {n}. " + "Wait, let me think again. " * 400 + "\n</think>\n\nDone.",
}
FAULTS = ("reset", "429", "500", "503", "abort", "nan", "cut")
ROUTER_LACKS = (
    "/ready",
    "/server_info",
    "/model_info",
    "/v1/loads",
    "/abort_request",
    "/tokenize",
    "/parse_function_call",
)


@dataclass
class Behaviour:
    model: str  # a folder
    name: str | None = None
    flavor: str = "sglang"  # or router, or vllm
    leads_with_prompt: bool = False  # as SGLang before 0.5.5 does
    thinks: bool = True
    markers: tuple = ("<think>", "</think>")
    always: str = ""  # a directive for every reply but preflight's
    delay: float = 0
    slots: int = 64
    context: int = 4096
    reserved: int = 0  # tokens of the context, for EAGLE's drafts
    fault_rate: float = 0
    api_key: str | None = None
    flags: dict = field(default_factory=dict)
    weight_version: str = "default"
    weights: int = 0  # servers with other ones give other logprobs
    greedy: float = 0  # the share of speculated tokens that are the likeliest, whatever the temperature
    # If it speculates: the chance that a draft is accepted, by a pattern of the text so far. The first match counts.
    drafts: dict = field(default_factory=dict)
    misscored: str | None = None  # a reply whose prompt has this text is scored wrongly
    reasoning_field: str | None = "reasoning_content"
    logprobs: str | None = "original"  # or "scaled" by temperature, or "drifting" once preflight is over
    noise: float = 0  # added to the logprobs of a reply that is scored
    seconds_per_token: float = 0
    batching: dict | None = None  # a Batcher's settings. With these, it decides when each token is made.
    dies_with: int | None = None  # so many requests in its batch, as if it had run out of memory
    incremental: bool = False  # a stream's events have only the new ids
    timeout: float | None = None  # a router's, for a whole request
    nan_at: int | None = None  # the next reply to get this far ends in NaN
    fails: str | None = None  # an endpoint that answers 500
    worker_starts: tuple = (0,)  # its HTTP workers answer in turn, each with its own start: this many seconds on
    hung: bool = False
    healthy_while_hung: bool = False
    ledger_file: str | None = None
    gate_file: str | None = None  # while this file exists, [gated] prompts wait and [denied] ones get a 401
    respond: Callable | None = None  # prompt text -> reply text, or None for the usual


@cache
def load_tokenizer(folder):
    import transformers

    if Path(folder, "tokenizer.json").exists():
        return transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Scripted:
    def __init__(self, behaviour, port=None, own_process=False, host="127.0.0.1"):
        self._host = host
        self.b, self.port, self.own_process = behaviour, port or free_port(), own_process
        self.url = f"http://127.0.0.1:{self.port}"
        if own_process and QuickTokenizer.can_read(behaviour.model):
            self.tokenizer = QuickTokenizer(behaviour.model)
        else:
            self.tokenizer = load_tokenizer(behaviour.model)
        self.ledger, self.requests, self.aborted, self.faults = [], [], [], Counter()
        self.asked_for = []  # each request's max_new_tokens, preflight's too
        self.running, self.most_running, self.crashes, self.preflights = {}, 0, 0, 0
        self._steps, self._random, self._runner = 0, random.Random(0), None
        self._loads = 0
        self.replies = []  # as the ledger, but whole however many requests each took
        self.generated = self.bytes_sent = self.timeouts = 0  # not counting preflight
        self.begun = {}  # by prompt: the reply that it is to get. Servers that share this can go on for each other.
        self._name, self._learned = os.urandom(8).hex(), 0
        self.batcher = Batcher(**behaviour.batching) if behaviour.batching else None
        self._batching, self._jobs = None, {}
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def start(self):
        asyncio.run_coroutine_threadsafe(self._up(), self._loop).result()
        return self

    def stop(self):
        asyncio.run_coroutine_threadsafe(self._down(), self._loop).result()

    def close(self):
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)

    async def _up(self):
        app = web.Application(middlewares=[self._guard], client_max_size=1 << 26)
        app.router.add_route("*", "/{path:.*}", self._route)
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.01)
        await self._runner.setup()
        self.started = time.time()
        await web.TCPSite(self._runner, self._host, self.port, backlog=2048).start()

    async def _down(self):
        runner, self._runner = self._runner, None
        if runner:
            for site in list(runner.sites):
                await site.stop()
            for connection in runner.server.connections:
                if connection.transport:
                    connection.transport.abort()
            await runner.cleanup()

    async def _run_batches(self):
        due = time.monotonic()
        while self._jobs:
            if self.b.dies_with and len(self.batcher.running) >= self.b.dies_with:
                await self._crash()
            due += self.batcher.advance()[0]
            await asyncio.sleep(due - time.monotonic())

    def _begin_job(self, aborted, job):
        self._jobs[aborted] = job
        self.batcher.waiting.append(job)
        if self._batching is None or self._batching.done():
            self._batching = self._loop.create_task(self._run_batches())
        return job

    def _worker_start(self):
        self._loads += 1
        return self.started + self.b.worker_starts[self._loads % len(self.b.worker_starts)]

    async def _crash(self):
        if self.own_process:
            os._exit(1)
        if self._runner:
            self.crashes += 1
            await self._down()
            await asyncio.sleep(0.3)
            await self._up()

    @web.middleware
    async def _guard(self, request, handler):
        key = self.b.api_key
        if key and not request.path.startswith("/health") and request.headers.get("Authorization") != f"Bearer {key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        return await handler(request)

    async def _route(self, request):
        b, path = self.b, request.path
        body = await request.json() if request.can_read_body else {}
        name = b.name or b.model
        if b.flavor == "vllm" and path == "/metrics":
            self._steps += not b.hung
            values = {"num_requests_running": len(self.running), "generation_tokens_total": self._steps}
            return web.Response(text="".join(f'vllm:{key}{{engine="0"}} {n}.0\n' for key, n in values.items()))
        if b.fails == path:
            return error(500, "Internal Server Error")
        if b.flavor == "router" and path == "/workers":
            return web.json_response({"workers": [{"worker_type": "regular", "is_healthy": True}]})
        if b.flavor == "router" and path in ROUTER_LACKS:
            return web.Response(status=404)
        if b.flavor == "vllm" and path not in (
            "/v1/models",
            "/version",
            "/health",
            "/tokenize",
            "/v1/completions",
            "/v1/chat/completions",
        ):
            return web.json_response({"detail": "Not Found"}, status=404)
        if path in ("/generate", "/v1/completions"):
            return await self._generate(request, body)
        if path in ("/health", "/health_generate", "/ready"):
            return web.Response(status=503 if b.hung and not b.healthy_while_hung else 200)
        if path == "/abort_request":
            self.aborted.append(body["rid"])
            for rid, aborted in self.running.items():
                if rid.startswith(body["rid"]):
                    aborted.set()
            return web.Response()
        self._steps += not b.hung
        load = {"num_running_reqs": len(self.running), "max_running_requests": b.slots, "num_used_tokens": self._steps}
        loads = self.batcher.loads() if self.batcher else {"loads": [load]}
        card = {"id": name, "owned_by": b.flavor} | ({} if b.flavor == "router" else {"max_model_len": b.context})
        model_type = json.loads(Path(b.model, "config.json").read_text())["model_type"]
        model = {"model_path": name, "model_type": model_type, "weight_version": b.weight_version}
        model |= {"disaggregation_mode": b.flags.get("disaggregation_mode", "null")}
        flags = {"allow_auto_truncate": False, "api_key": b.api_key, "internal_states": [{"api_key": b.api_key}]}
        longest = b.context - 6 - b.reserved
        answers = {
            "/v1/loads": lambda: {"process_start_time": self._worker_start(), **loads},
            "/v1/models": lambda: {"data": [card]},
            "/version": lambda: {"version": "0.32.0"},
            "/model_info": lambda: model,
            "/get_model_info": lambda: model,
            "/server_info": lambda: {"version": "1.0.1", "max_req_input_len": longest, **flags, **b.flags},
            "/tokenize": lambda: {"tokens": self._tokenize(body)},
            "/parse_function_call": lambda: parse_calls(body["text"], body["tools"]),
            "/v1/chat/completions": lambda: {"choices": [{"message": {b.reasoning_field or "content": "Hm"}}]},
        }
        if path not in answers:
            return web.json_response({"detail": "Not Found"}, status=404)
        return web.json_response(answers[path]())

    def _tokenize(self, body):
        if "messages" not in body:
            self.preflights += body["prompt"] == "a\n\n2024"
            return self.tokenizer.encode(body["prompt"], add_special_tokens=False)
        hidden = Path(self.b.model, "server.template")
        return self.tokenizer.apply_chat_template(
            body["messages"],
            tools=body.get("tools"),
            chat_template=hidden.read_text() if hidden.exists() else None,
            add_generation_prompt=True,
            return_dict=False,
            **body.get("chat_template_kwargs", {}),
        )

    def _gate_closed(self):
        return self.b.gate_file and Path(self.b.gate_file).exists()

    async def _generate(self, request, body):
        b = self.b
        ids, sampling = body.get("input_ids") or body.get("prompt"), body.get("sampling_params", body)
        most = sampling.get("max_new_tokens", sampling.get("max_tokens", 128))
        rid = body.get("rid") or os.urandom(8).hex()
        text = self.tokenizer.decode(ids)
        if most == 0 and body.get("return_logprob"):
            drifts = b.logprobs == "drifting" or (b.misscored and b.misscored in text)
            scale = 1.5 if drifts and not rid.startswith("preflight") else 1
            scores = [
                [p + b.noise, *rest] for p, *rest in logprobs(ids, body["logprob_start_len"] + 1, scale, b.weights)
            ]
            meta = {"input_token_logprobs": [[None, 0, None], *scores]}
            if body.get("top_logprobs_num") and b.logprobs:  # a misscored reply's ids are never the likeliest
                places = ([[-0.1, id_ + bool(drifts), None], [-4.0, id_ + 2, None]] for _, id_, _ in scores)
                meta["input_top_logprobs"] = [None, *places]
            return web.json_response({"meta_info": meta})
        if "prompt_logprobs" in body:
            scores = [{str(id_): {"logprob": p + b.noise, "rank": 1}} for p, id_, _ in logprobs(ids, 1, 1, b.weights)]
            return web.json_response({"choices": [{"prompt_logprobs": [None, *scores]}]})
        real = not rid.startswith("preflight") and text != "Hello"
        real = real and not (b.flavor == "vllm" and re.search(r"What|How many|^Unrelated", text))
        directives = set(re.findall(r"\[([a-z-]+)\]", text)) | ({b.always} if real else set())
        if real:
            self.requests.append({"rid": rid, "prompt": ids, "sampling": sampling, "text": text})
            self.requests[-1]["salt"] = body.get("extra_key")
        self.asked_for.append(most)
        room, counted = min(b.context, b.flags.get("max_req_input_len", b.context) + 6), len(ids) + b.reserved
        if counted + most > room:
            said = f"This model's maximum context length is {room} tokens on this server."
            return error(400, f"{said} You requested {counted} tokens from the input messages and {most} more.")
        if b.flavor == "vllm" and sampling.get("temperature", 1) > 2:
            return error(400, "temperature must be in [0, 2]")
        if rid in self.running:
            return error(400, f"Duplicate request ID detected: {rid}")
        if "refuse" in directives:
            return error(400, "No.")
        if "denied" in directives and self._gate_closed():
            await asyncio.sleep(0.5)  # after the replies that were asked for with it
            return web.json_response({"error": "Unauthorized"}, status=401)

        aborted = self.running[rid] = asyncio.Event()
        self.most_running = max(self.most_running, len(self.running))
        try:
            async with asyncio.timeout(b.timeout):
                await self._wait_to_begin(directives, real, most, aborted)
                return await self._reply(request, body, sampling, ids, text, directives, real, most, aborted)
        except ConnectionError:
            return web.Response()
        except TimeoutError:
            self.timeouts += 1
            return self._fault(request, "reset" if body.get("stream") else "500", ids, [])
        finally:
            del self.running[rid]
            if job := self._jobs.pop(aborted, None):
                self.batcher.remove(job)

    async def _wait_to_begin(self, directives, real, most, aborted):
        b = self.b
        if "crash" in directives or ("crash-late" in directives and most > 1):
            await asyncio.sleep(0.05)
            self._crashing = self._loop.create_task(self._crash())
            await asyncio.Event().wait()
        until = time.monotonic() + (3 if "slow" in directives else b.delay * real * (most > 1))
        while not aborted.is_set() and (
            time.monotonic() < until or b.hung or ("gated" in directives and self._gate_closed())
        ):
            await asyncio.sleep(0.005)

    def _recall(self, ids, text, directives):
        """The whole reply that these ids are the prompt of, or a part of."""
        self._learn_from_other_processes()
        for length in {len(prompt) for prompt in list(self.begun)}:
            for known in self.begun.get(tuple(ids[:length]), ()) if length < len(ids) else ():
                if len(ids) - length < len(known["output"]) and known["output"][: len(ids) - length] == ids[length:]:
                    return known
        known = {"prompt": ids, "output": self._compose(text, directives), "since": 0}
        self.begun.setdefault(tuple(ids), []).append(known)
        if self.b.ledger_file:
            with Path(f"{self.b.ledger_file}.begun").open("a") as file:
                file.write(json.dumps([self._name, known]) + "\n")
        return known

    def _learn_from_other_processes(self):
        """Servers that share a ledger go on with each other's replies, as copies of one model would."""
        if self.b.ledger_file and (path := Path(f"{self.b.ledger_file}.begun")).exists():
            with path.open("rb") as file:
                file.seek(self._learned)
                while (line := file.readline()).endswith(b"\n"):
                    self._learned, (name, known) = file.tell(), json.loads(line)
                    if name != self._name:
                        self.begun.setdefault(tuple(known["prompt"]), []).append(known)

    async def _reply(self, request, body, sampling, ids, text, directives, real, most, aborted):
        b = self.b
        fault = "abort" if aborted.is_set() else next(iter(directives & set(FAULTS)), None)
        if not fault and self._random.random() < b.fault_rate:
            fault = self._random.choice(FAULTS)
        if text.startswith("Unrelated") and not fault:
            return web.json_response(self._answer(ids, self._draw(ids, sampling, most), {"type": "length"}))
        known = self._recall(ids, text, directives)
        given = len(ids) - len(known["prompt"])
        output = known["output"][given:]
        finish = {"type": "stop", "matched": output[-1]}
        if b.drafts and (stop := next((at for at in output if at in sampling.get("stop_token_ids", ())), None)):
            output, finish = output[: output.index(stop) + 1], {"type": "stop", "matched": stop}
        if len(output) >= most:  # SGLang looks at the length first
            output, finish = output[:most], {"type": "length", "length": most}
        if fault:
            return self._fault(request, fault, ids, output)
        if real and b.nan_at and given < b.nan_at <= given + len(output):
            output, finish, b.nan_at = output[: b.nan_at - given], {"type": "stop", "matched": "NaN happened"}, None
        each = b.seconds_per_token + 0.01 * sampling.get("ignore_eos", False)
        if sampling.get("ignore_eos"):
            output, finish = (output * most)[:most], {"type": "length", "length": most}
        interval = 1 if b.flavor == "router" else sampling.get("stream_interval", 1)
        scale = sampling.get("temperature") if b.logprobs == "scaled" else 1
        wanted = body.get("return_logprob") or "logprobs" in body
        scores = wanted and b.logprobs and logprobs(ids + output, len(ids), scale, b.weights)
        stream, began, sent = None, time.monotonic(), 0
        job = self.batcher and real and self._begin_job(aborted, Job(len(ids), len(output), most))
        if body.get("stream"):
            stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await stream.prepare(request)
        for end in [*(range(1, len(output), interval) if stream is not None else ()), len(output)]:
            made = sent
            while made < end or b.hung:
                if aborted.is_set():
                    return await self._abort(request, stream, ids, output[:made])
                now = made if b.hung else min(end, int((time.monotonic() - began) / each)) if each else end
                now = min(end, job.made) if job else now
                self.generated, made = self.generated + (now - made) * real, now
                if made < end or b.hung:
                    await asyncio.sleep(0.02 if job else 0.005)
            last = end == len(output)
            if last and real and most > 1 and finish.get("matched") != "NaN happened":
                self._note(known, given + end)
            deltas = stream is not None and (b.incremental or b.flavor == "vllm")
            answer = self._answer(ids, output[:end], finish if last else None, sent * deltas)
            if job:
                answer["meta_info"]["num_retractions"] = job.retractions
            if scores and b.flavor == "vllm":
                answer["choices"][0]["logprobs"] = {"token_logprobs": [p for p, *_ in scores[sent * deltas : end]]}
            elif scores:
                answer["meta_info"]["output_token_logprobs"] = scores[sent * deltas : end]
            data, sent = json.dumps(answer), end
            self.bytes_sent += len(data) * real
            if stream is None:
                return web.Response(text=data, content_type="application/json")
            await stream.write(f"data: {data}\n\n".encode() + b"data: [DONE]\n\n" * last)
        return stream

    def _draw(self, ids, sampling, most):
        """From a model that gives its likeliest token half the time. A request's first token is not speculated."""
        output, chance = [], random.Random(sampling.get("sampling_seed", 42) if self._is_deterministic else None)
        while len(output) < most:
            is_greedy = sampling["temperature"] == 0 or (output and chance.random() < self.b.greedy)
            rank = 0 if is_greedy else chance.choice([0, 0, 0, 1, 2, 3])
            output.append(100 + (hash((*ids, *output)) + rank) % 50)
        return output

    @property
    def _is_deterministic(self):
        return self.b.flags.get("enable_deterministic_inference")

    async def _abort(self, request, stream, ids, output):
        answer = self._answer(ids, output, {"type": "abort", "message": "Aborted"})
        if stream is None:
            return web.json_response(answer)
        await stream.write(f"data: {json.dumps(answer)}\n\ndata: [DONE]\n\n".encode())
        return stream

    def _note(self, known, end):
        """A request has ended. Its entry in the ledger includes what interrupted ones gave before it."""
        prompt, output, since = known["prompt"], known["output"], known["since"]
        known["since"] = end
        self.ledger.append({"prompt": prompt + output[:since], "output": output[since:end]})
        if end == len(output):
            self.replies.append({"prompt": prompt, "output": output})
        if self.b.ledger_file:
            with Path(self.b.ledger_file).open("a") as file:
                file.write(json.dumps(self.ledger[-1]) + "\n")

    def _compose(self, text, directives):
        reply = self.b.respond and self.b.respond(text)
        if reply is None:
            # Never the same twice, so that a lost or doubled reply shows.
            reply = REPLIES[next(iter(directives & REPLIES.keys() - {""}), "")].format(n=os.urandom(4).hex())
            if not self.b.thinks:
                reply = reply.rpartition("\n")[2]
            elif text.endswith("<|start|>assistant"):
                final = "<|end|><|start|>assistant<|channel|>final<|message|>"
                reply = "<|channel|>analysis<|message|>" + reply.replace("\n</think>\n\n", final)
            elif not text.rstrip().endswith("<think>"):
                reply = "<think>\n" + reply
            reply = reply.replace("<think>", self.b.markers[0]).replace("</think>", self.b.markers[1])
        end = (
            "" if reply.endswith("<|call|>") else "<|im_end|>" if "<|im_middle|>" in text else self.tokenizer.eos_token
        )
        return self.tokenizer.encode(reply + end, add_special_tokens=False)

    def _answer(self, ids, output, finish, sent=0):
        counts = {"prompt_tokens": len(ids), "completion_tokens": len(output)}
        if self.b.flavor == "vllm":
            return {
                "choices": [{"token_ids": output[sent:], "finish_reason": finish and finish["type"]}],
                "usage": counts,
            }
        meta = {"finish_reason": finish, "weight_version": self.b.weight_version, **counts}
        if self.b.drafts and finish and len(output) > 1:
            meta["spec_correct_drafts_histogram"] = self._steps_for(ids, output)
        return {"text": "", "output_ids": ids[-5:] * self.b.leads_with_prompt + output[sent:], "meta_info": meta}

    def _steps_for(self, ids, output):
        """As SGLang counts them: the first token takes no step, and the last step may accept more than is needed."""
        text = self.tokenizer.decode(ids)
        chance = next(chance for pattern, chance in self.b.drafts.items() if re.search(pattern, text))
        histogram, made = [0] * 4, 1
        while made < len(output):
            accepted = next((number for number in range(3) if self._random.random() >= chance), 3)
            histogram[accepted] += 1
            made += accepted + 1
        while not histogram[-1]:
            histogram.pop()
        return histogram

    def _fault(self, request, fault, ids, output):
        self.faults[fault] += 1
        if fault == "reset":
            request.transport.abort()
            return web.Response()
        if fault == "cut":
            return web.Response(text=json.dumps(self._answer(ids, output, {"type": "stop"}))[:40])
        if fault == "abort":
            return web.json_response(self._answer(ids, output[:3], {"type": "abort", "message": "Aborted"}))
        if fault == "nan":
            corrupt = [*output[:3], output[-1]]
            return web.json_response(self._answer(ids, corrupt, {"type": "stop", "matched": "NaN happened"}))
        return web.json_response({"object": "error", "message": "Not now.", "code": int(fault)}, status=int(fault))


def logprobs(ids, start, scale, weights):
    """Each depends on all the ids up to it, as a model's do."""
    return [[-scale * (1 + hash((weights, *ids[: at + 1])) % 100 / 50), ids[at], None] for at in range(start, len(ids))]


def error(status, message):
    return web.json_response({"error": {"message": message}}, status=status)


def parse_calls(text, tools):
    """Qwen's, Kimi's and gpt-oss's calls. Like SGLang, it drops those that it can't read or doesn't know."""
    found = re.findall(r"<\|tool_call_begin\|>functions\.(\w+):\d+<\|tool_call_argument_begin\|>(.*?)<\|tool", text)
    found += re.findall(r"to=functions\.(\w+).*?<\|message\|>(.*?)<\|call\|>", text)
    for block in re.findall(r"<tool_call>\n(.*?)\n</tool_call>", text, re.S):
        try:
            found.append((json.loads(block)["name"], json.dumps(json.loads(block)["arguments"])))
        except ValueError:
            continue
    known = {tool["function"]["name"] for tool in tools}
    calls = [{"name": name, "parameters": arguments} for name, arguments in found if name in known]
    return {"normal_text": re.split(r"<tool_call>|<\|tool_calls_section", text)[0].strip(), "calls": calls}
