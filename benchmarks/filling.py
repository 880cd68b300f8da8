"""Fill a data set's journal without a server, which would take many times as long as what is then measured."""

import re
import zlib
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from benchmarks.publish_steps import plan_run
from benchmarks.replies import zipf_words
from tracemill.dataset import journal
from tracemill.dataset.conversation import Request, advance
from tracemill.dataset.journal.files import encode_segment
from tracemill.dataset.prompts import prompts_of
from tracemill.dataset.records import Generation, Prompt, Trace
from tracemill.digest import digest
from tracemill.steps.run import Run

# So many that a compressor finds no stretch twice in what it has in view.
_CORPUS_TOKENS = 50_000_000


def fill_journal(recipe_file: Path) -> None:
    """Store a sound reply to each prompt, of the length that it states, in a file for each chunk as a run does."""
    run = plan_run(recipe_file)
    plan = run.folder.plan()
    (rules,) = run.rules(plan.mendable).values()
    writer = _ReplyWriter(run)
    for chunk in plan.chunks:
        traces = []
        for prompt in prompts_of(run.storage, [chunk.prompts]):
            request = advance(prompt, 0, lambda *_: [], rules)
            assert isinstance(request, Request)
            traces.append(writer.trace(prompt, request.key))
        folder = journal.folder(run.id, chunk.index)
        run.storage.put(f"{folder}/attempt/000000.seg", encode_segment(traces))
        journal.compact(run.storage, folder)


class _ReplyWriter:
    def __init__(self, run: Run) -> None:
        self._run = run
        tokenizer = Tokenizer.from_file(f"{run.recipe.model.path}/tokenizer.json")
        words, drawn = zipf_words(tokenizer, _CORPUS_TOKENS)
        self._corpus = np.array([id_ for id_, _ in words], np.int32)[drawn]
        self._close_id, self._stop_id = tokenizer.encode("</think><|im_end|>").ids

    def trace(self, prompt: Prompt, key: str) -> Trace:
        """Four fifths of the reply are thought."""
        (message,) = messages = prompt.script.opening
        length = int(re.findall(r"#(\d+)#", message.content)[0])
        start = zlib.crc32(key.encode()) % (_CORPUS_TOKENS - length)
        output_ids = self._corpus[start : start + length].copy()
        close = (length - 2) * 4 // 5
        output_ids[[close, -1]] = self._close_id, self._stop_id
        prompt_ids = np.array(self._run.chat.render(messages), np.int32)
        record = Generation(
            id=digest(key),
            key=key,
            created=0,
            run=self._run.id,
            session="none",
            source=prompt.source,
            conversation=prompt.id,
            parent=None,
            continues=None,
            finish_reason="stop",
            error=None,
            cap=length,
            prompt_tokens=len(prompt_ids),
            output_tokens=length,
            extends_parent=False,
            calls=(),
            reasoning_tokens=close + 1,
            checked_with=self._run.built_in_checks[prompt.mode].fingerprint,
        )
        return Trace(record, prompt_ids, output_ids, messages)
