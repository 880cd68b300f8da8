"""Whether a server samples the tokens that it verifies. Some keep the likeliest one, whatever the temperature.

A reply's first token is never speculated. So for each later place in a reply, the server is asked twice for one token
after the same ids: at temperature 0, for the likeliest token, and with the reply's own sampling, for a plain draw.
That needs no logprobs, and so works through any router.

The bound. On a sound server the reply's token and the plain draw have one distribution. So where just one of the two is
the likeliest token, a fair coin says which, whatever the model and the earlier places. The odds begin at 1, and such a
place multiplies them by 1.6 if the reply has the likeliest token, and by 0.4 if not. Their mean stays 1, so by Ville's
inequality they ever reach 20,000 with a chance of at most 1 in 20,000. A greedy server gets there in 22 places.

A server is also refused if fewer than 48 plain draws in 640 depart from the likeliest token. If the model's chance of
departing averages 1 in 7 or more, Chernoff's bound for that is 1 in 500,000. The sum is under 1 in 19,000.
"""

import random
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import cycle
from typing import NamedTuple

from tracemill.client.backends.base import Ask, Backend
from tracemill.client.backends.faults import patiently
from tracemill.client.preflight.canaries import Finding
from tracemill.client.tasks import together
from tracemill.model.chat import Chat

# Without the template, after which a reasoning model is sure of its first words.
_OPENINGS = tuple(f"Unrelated words: {word}," for word in ("lantern", "gravel", "plum", "orbit", "velvet", "otter"))
_TEMPERATURE = 2  # vLLM takes no more
_TOP_K = 4  # so that the text stays one that a drafter can guess
_PLACES, _PLACES_AT_ONCE = 16, 4  # in one reply
_MOST_PLACES, _ENOUGH_DEPARTURES = 640, 48
_STAKE, _ODDS_TO_REFUSE = 0.6, 20_000


class Place(NamedTuple):
    made: int
    plain: int
    likeliest: int


@dataclass
class Tally:
    places: int = 0
    made_departures: int = 0  # from the likeliest token
    plain_departures: int = 0
    odds: float = 1  # that the server favours the likeliest token

    def add(self, places: Iterable[Place]) -> None:
        for made, plain, likeliest in places:
            made_departs, plain_departs = made != likeliest, plain != likeliest
            self.places += 1
            self.made_departures += made_departs
            self.plain_departures += plain_departs
            if made_departs != plain_departs:
                self.odds *= 1 + _STAKE if plain_departs else 1 - _STAKE

    def verdict(self) -> Finding | None:
        """None while more places are needed."""
        if self.odds >= _ODDS_TO_REFUSE:
            return "failed", (
                f"{self}. So it speculates without sampling as it is asked to, as SGLang does on a CPU, on an XPU, and "
                "on ROCm without --speculative-use-rejection-sampling. Restart it without speculative decoding, or "
                "with a kind that is lossless"
            )
        if self.plain_departures >= _ENOUGH_DEPARTURES:
            return "passed", str(self)
        if self.places >= _MOST_PLACES:
            return "failed", (
                f"{self}, at temperature {_TEMPERATURE}. That is too few to show that it samples. See that nothing "
                "overrides a request's temperature, and restart it without speculative decoding"
            )
        return None

    def __str__(self) -> str:
        return (
            f"{self.made_departures} of {self.places} tokens within replies are not the likeliest, against "
            f"{self.plain_departures} that were drawn one by one"
        )


async def prove_sampling(backend: Backend, chat: Chat, *, seeded: bool) -> Finding:
    async def draw(ids: list[int], tokens: int, temperature: float) -> list[int]:
        sampling = {"temperature": temperature, "top_k": _TOP_K, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
        sampling |= {"max_new_tokens": tokens, "ignore_eos": True}
        if seeded:  # or all draws would share one seed
            sampling["sampling_seed"] = random.getrandbits(31)
        size = chat.spec.vocab_size
        reply = await patiently(lambda: backend.generate(Ask(ids, sampling, f"preflight-{uuid.uuid4().hex}", size)))
        return list(reply.output_ids.tolist())

    async def place(ids: list[int], made: int) -> Place:
        plain, likeliest = await together([draw(ids, 1, _TEMPERATURE), draw(ids, 1, 0)])
        return Place(made, plain[0], likeliest[0])

    tally, openings = Tally(), cycle(_OPENINGS)
    while (finding := tally.verdict()) is None:
        prompt = chat.encode(next(openings))
        reply = await draw(prompt, 1 + _PLACES, _TEMPERATURE)
        if len(reply) < 2:
            return "failed", "it ends replies after one token, though it was sent ignore_eos. Attach to it directly"
        for first in range(1, len(reply), _PLACES_AT_ONCE):
            group = range(first, min(first + _PLACES_AT_ONCE, len(reply)))
            tally.add(await together(place(prompt + reply[:at], reply[at]) for at in group))
    return finding
