"""Decode by looking up each id's bytes, which is many times faster than a tokenizer for byte-level vocabularies."""

from typing import Any, Self

import numpy as np
import pyarrow as pa

from tracemill.model.messages import Ids
from tracemill.model.tokenizer import AWKWARD_TEXTS, decode, encode

# A byte-level vocabulary writes each printable byte as itself, and the others as the letters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = sorted(set(range(256)) - set(_PRINTABLE))
_AS_BYTES = dict.fromkeys(_OTHERS, 0xFFFD) | {0x100 + n: byte for n, byte in enumerate(_OTHERS)}
_FEW = 32  # ids, for which calling Arrow costs more than it saves


def _bytes_of(token: str) -> bytes:
    try:
        return token.translate(_AS_BYTES).encode("latin-1")
    except UnicodeEncodeError:  # an added token, in plain text
        return token.encode()


class ByteTable:
    def __init__(self, tokens: dict[str, int]) -> None:
        pieces = [b""] * (max(tokens.values()) + 1)
        for token, id_ in tokens.items():
            pieces[id_] = _bytes_of(token)
        self.by_id, self._pieces = pieces, pa.array(pieces, pa.binary())

    @classmethod
    def proven(cls, tokenizer: Any) -> Self | None:
        """A table, if it gives the tokenizer's own text for every id, and for text of each kind."""
        try:
            tokens = tokenizer.get_vocab()
            table = cls(tokens)
            trials = [encode(tokenizer, f"{lead}{text}") for text in AWKWARD_TEXTS for lead in ("", " ")]
            trials += [[*trials[0], id_, id_, *trials[1]] for id_ in list(tokenizer.added_tokens_decoder)[:8]]
            trials.append(np.random.default_rng(0).permutation(sorted(tokens.values())).tolist())
            same = all(table.decode(np.array(ids, np.int32)) == decode(tokenizer, ids) for ids in trials)
        except Exception:  # whatever a model's own tokenizer code raises
            return None
        return table if same else None

    def decode(self, ids: Ids) -> str | None:
        """None if an id is not in the table: a model's vocabulary is often larger than its tokenizer's."""
        try:
            if len(ids) <= _FEW:
                return b"".join([self.by_id[id_] for id_ in ids.tolist()]).decode(errors="replace")
            taken = self._pieces.take(pa.Array.from_buffers(pa.int32(), len(ids), [None, pa.py_buffer(ids)]))
        except IndexError:
            return None
        return str(taken.buffers()[2] or b"", "utf-8", "replace")
