"""The simulated server's replies: Zipf-distributed words, cut from bytes that are encoded once."""

import re
import zlib
from typing import Any

import msgspec
import numpy as np
from tokenizers import Tokenizer

LOOP_TOKENS = 1 << 15  # longer than any cap
_CORPUS = 2_000_000
_LOOP_BEGINS, _LOOP_PERIOD = 300, 40


class Replies:
    def __init__(self, tokenizer: Tokenizer) -> None:
        words = sorted(
            (id_, word[1:]) for word, id_ in tokenizer.get_vocab().items() if re.fullmatch("Ġ[A-Za-z]+", word)
        )
        weights = 1 / np.arange(1, len(words) + 1)
        drawn = np.random.default_rng(0).choice(len(words), _CORPUS, p=weights / weights.sum())
        drawn = np.concatenate([drawn, np.resize(drawn[:_LOOP_PERIOD], LOOP_TOKENS)])
        self._ids = self._joined([f"{id_}," for id_, _ in words], drawn)
        self._text = self._joined([f" {word}" for _, word in words], drawn)
        self._close, self.stop = tokenizer.encode("</think><|im_end|>").ids

    @staticmethod
    def _joined(pieces: list[str], drawn: Any) -> tuple[bytes, Any]:
        ends = np.cumsum([0, *np.array([len(piece) for piece in pieces])[drawn]])
        return "".join(map(pieces.__getitem__, drawn.tolist())).encode(), ends.data

    def part(self, seed: bytes, length: int, first: int, last: int) -> tuple[msgspec.Raw, msgspec.Raw]:
        """The ids and the text, as JSON, of some tokens of a reply. Four fifths of it are thought, unless it loops."""
        loops = length == LOOP_TOKENS
        start = _CORPUS - _LOOP_BEGINS if loops else zlib.crc32(seed) % (_CORPUS - length)
        close = length if loops else (length - 2) * 4 // 5

        def cut(data: bytes, ends: Any, closer: bytes, stop: bytes) -> bytes:
            thought = data[ends[start + min(first, close)] : ends[start + min(last, close)]]
            answer = data[ends[start + max(first, close + 1)] : ends[start + min(last, length - 1)]]
            return b"".join([thought, closer * (first <= close < last), answer, stop * (last == length)])

        ids = cut(*self._ids, b"%d," % self._close, b"%d," % self.stop)
        return msgspec.Raw(b"[%s]" % ids[:-1]), msgspec.Raw(b'"%s"' % cut(*self._text, b"</think>", b""))
