"""Cut a run's work into chunks, and store each chunk's prompts."""

import math
from collections import Counter
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tracemill import scratch
from tracemill.dataset.records import PROMPTS
from tracemill.dataset.runs.results import Chunk
from tracemill.steps.plan.work import Work
from tracemill.storage import Storage
from tracemill.storage.scatter import Scatter
from tracemill.storage.tables import read_table, to_parquet, values
from tracemill.wording import counted

_MOST_CHUNKS = 1000  # Airflow maps at most 1024 tasks


def write_chunks(
    storage: Storage,
    selection: list[str],
    work: Work,
    *,
    order: NDArray[np.intp],
    least_size: int,
    folder: str,
    after: int | None = None,
) -> list[Chunk]:
    """`order` has the indices of the work's entries, in the order in which they are to be generated.

    `after`: how many chunks come before these, in a run that may get more.
    """
    if not len(order):
        return []
    edges = _edges(work.first_key[order], least_size)
    ranks = np.argsort(order)
    chunks = []
    with scratch.folder() as buckets_folder:
        scatter = Scatter(buckets_folder, PROMPTS)
        start = 0
        for key in selection:
            table = read_table(storage, key)
            here = slice(*np.searchsorted(work.place, [start, start + len(table)]))
            chunk_numbers = np.searchsorted(edges, ranks[here], side="right") - 1
            scatter.add(table.take(work.place[here] - start), chunk_numbers, ranks[here])
            start += len(table)
        for number, (first, end) in enumerate(pairwise(edges)):
            prompts = scatter.take(number)
            key = f"{folder}/chunks/{number:05d}.parquet"
            storage.put(key, to_parquet(prompts))
            needs = set(work.needs[order[first:end]].tolist())
            index = number + (after or 0)
            of_all = f" of {len(edges) - 1}" if after is None else ""
            chunk = Chunk(
                index=index,
                label=f"chunk {index + 1}{of_all}: {counted(len(prompts), 'prompt')}",
                sources=dict(Counter(values(prompts["source"]))),
                prompts=key,
                journals=sorted({file for each in needs for file in work.journals[each]}),
            )
            chunks.append(chunk)
    return chunks


def _edges(first_keys: NDArray[np.uint64], least_size: int) -> list[int]:
    """Where each chunk begins, and where the last ends. Conversations that begin alike stay in one chunk."""
    total = len(first_keys)
    size = max(least_size, math.ceil(total / _MOST_CHUNKS))
    edges = [0]
    while edges[-1] < total:
        end = min(total, edges[-1] + size)
        while end < total and first_keys[end] == first_keys[end - 1]:
            end += 1
        edges.append(end)
    return edges
