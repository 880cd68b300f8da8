"""The simulated server's replies: Zipf-distributed words, cut from bytes that are encoded once."""

import re
import zlib
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

LOOP_TOKENS = 1 << 15  # longer than any cap
_CORPUS_TOKENS = 2_000_000
_LOOP_BEGINS = 300
_LOOP_PERIOD = 40


class Part(NamedTuple):
    """Some tokens of a reply, as JSON."""

    ids: msgspec.Raw
    text: msgspec.Raw


class _Corpus:
    """A long run of tokens in one spelling, from which any stretch can be cut without encoding it."""

    def __init__(self, spellings: list[str], tokens: NDArray[np.int64]) -> None:
        self._bytes = "".join([spellings[token] for token in tokens.tolist()]).encode()
        widths = np.array([len(spelling) for spelling in spellings])
        self._offsets = np.concatenate([[0], widths[tokens].cumsum()]).data

    def cut(self, first: int, last: int) -> bytes:
        return self._bytes[self._offsets[first] : self._offsets[last]]


def zipf_words(tokenizer: Tokenizer, count: int) -> tuple[list[tuple[int, str]], NDArray[np.int64]]:
    """The vocabulary's whole words with their ids, and `count` draws from that list."""
    vocabulary = tokenizer.get_vocab()
    words = sorted((id_, word[1:]) for word, id_ in vocabulary.items() if re.fullmatch("Ġ[A-Za-z]+", word))
    weights = 1 / np.arange(1, len(words) + 1)
    return words, np.random.default_rng(0).choice(len(words), count, p=weights / weights.sum())


class Replies:
    def __init__(self, tokenizer: Tokenizer) -> None:
        words, sound = zipf_words(tokenizer, _CORPUS_TOKENS)
        loop = np.resize(sound[:_LOOP_PERIOD], LOOP_TOKENS)
        tokens = np.concatenate([sound, loop])
        self._ids = _Corpus([f"{id_}," for id_, _ in words], tokens)
        self._text = _Corpus([f" {word}" for _, word in words], tokens)
        self._close_id, self.stop_id = tokenizer.encode("</think><|im_end|>").ids

    def part(self, seed: bytes, length: int, *, first: int, last: int) -> Part:
        """Tokens `first` to `last` of a reply. Four fifths of the reply are thought, or all of it if it loops."""
        if length == LOOP_TOKENS:
            start = _CORPUS_TOKENS - _LOOP_BEGINS
            close = length
        else:
            start = zlib.crc32(seed) % (_CORPUS_TOKENS - length)
            close = (length - 2) * 4 // 5

        def spell(corpus: _Corpus, closer: bytes, stop: bytes) -> bytes:
            spelled = corpus.cut(start + min(first, close), start + min(last, close))
            if first <= close < last:
                spelled += closer
            spelled += corpus.cut(start + max(first, close + 1), start + min(last, length - 1))
            if last == length:
                spelled += stop
            return spelled

        ids = spell(self._ids, closer=b"%d," % self._close_id, stop=b"%d," % self.stop_id)
        text = spell(self._text, closer=b"</think>", stop=b"")
        return Part(ids=msgspec.Raw(b"[%s]" % ids.removesuffix(b",")), text=msgspec.Raw(b'"%s"' % text))
