"""Which setting to try next. A start can take many minutes, so the limit that was seen picks it.

A *move* is one kind of change. None touches a flag that changes the output or enters a generation key.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec.structs import replace

from tracemill.client.pool.window import MOST_SLOTS
from tracemill.dataset.runs.tuning import Setting, Try, Tuning
from tracemill.dataset.runs.usage import Limit, mamba_flag
from tracemill.launch.plan.footprint import Footprint
from tracemill.launch.plan.parallel import number, spelled_out
from tracemill.recipe import Recipe
from tracemill.recipe.launch import Launch

_BOLD, _CAREFUL = 4, 2  # the factor of a step. The careful one is for when the bold one has gone too far.
_WORTH_ANOTHER_STEP = 1.1  # each further step of one kind gains far less
_MOST_FRACTION = 0.93  # beyond it, a server that has passed a short try may run out of memory on a rare long prompt
_MOST_PREFILL = 32768
_MAMBA_RATIO = 0.9  # SGLang's default
_MAMBA_STATES = 5  # the most that SGLang keeps for each request


class Step(NamedTuple):
    move: str
    setting: Setting
    base: int = 0  # the number of the try that it changes


@dataclass(frozen=True)
class Search:
    recipe: Recipe
    size: Footprint
    fits_the_host: Callable[[dict[str, Any]], bool]  # whether a CPU server with these flags leaves memory to spare

    @property
    def launch(self) -> Launch:
        assert self.recipe.server.launch
        return self.recipe.server.launch

    def next_step(self, tuning: Tuning) -> Step | None:
        if not tuning.tries:
            return Step("", Setting())
        if not tuning.ranked:
            return None
        best, last = tuning.ranked[0], tuning.tries[-1]
        candidates = [(best, move) for move in (*_LIFTS.get(best.limit, ()), *_WHATEVER_THE_LIMIT)]
        # The last try may have gained nothing only because it ran into a second limit at once.
        if last.gain and not last.gain.is_loss and last.limit != best.limit:
            candidates = [(last, move) for move in _LIFTS.get(last.limit, ())] + candidates
        tried = [each.setting for each in tuning.tries]
        for base, move in candidates:
            factor = _factor(move.__name__, tuning.tries)
            setting = move(self, base, factor) if factor else None
            if setting and setting not in tried:
                return Step(move.__name__, setting, base.number)
        return None

    def more_slots(self, base: Try, factor: int) -> Setting | None:
        copies = int(number(base.flags, "dp_size", default=1))
        asked = int(number(base.flags, "max_running_requests"))
        slots = asked or base.slots // copies
        if not 0 < slots < MOST_SLOTS:
            return None
        args: dict[str, float] = {"max_running_requests": min(MOST_SLOTS, slots * factor)}
        flag = mamba_flag(base.flags)
        if flag == "max_mamba_cache_size":
            states = int(number(base.flags, flag))
            if states < _MAMBA_STATES * factor * base.slots // copies:
                args[flag] = states * factor
        elif flag and (not asked or base.slots // copies <= asked - _attention_groups(base)):
            args[flag] = round(number(base.flags, flag, default=_MAMBA_RATIO) * factor, 3)
        return _with(base, **args)

    def any_concurrency(self, base: Try, factor: int) -> Setting | None:
        return replace(base.setting, any_concurrency=True)

    def more_pool_tokens(self, base: Try, factor: int) -> Setting | None:
        most = int(number(base.flags, "max_total_tokens"))
        if not most:
            return None
        for tokens in (most * factor, most * _CAREFUL):
            if not _is_on_cpu(base) or self.fits_the_host(base.flags | {"max_total_tokens": tokens}):
                return _with(base, max_total_tokens=tokens)
        return None

    def more_memory(self, base: Try, factor: int) -> Setting | None:
        fraction = number(base.flags, "mem_fraction_static")
        if _is_on_cpu(base) or not 0 < fraction < _MOST_FRACTION - 0.01:
            return None
        higher = round(fraction + (_MOST_FRACTION - fraction) * factor / _BOLD, 3)
        return _with(base, **self._memory_flags(base) | {"mem_fraction_static": higher})

    def larger_prefill(self, base: Try, factor: int) -> Setting | None:
        size = self._prefill_size(base)
        if not 0 < size < _MOST_PREFILL:
            return None
        return _with(base, **self._memory_flags(base) | {"chunked_prefill_size": min(_MOST_PREFILL, size * factor)})

    def fewer_replicas(self, base: Try, factor: int) -> Setting | None:
        """The weights are held fewer times, which leaves more for the pool."""
        return self._split(base, tp=2 * _tp(base))

    def more_replicas(self, base: Try, factor: int) -> Setting | None:
        """The GPUs wait less for each other."""
        return self._split(base, tp=_tp(base) // 2)

    def attention_dp(self, base: Try, factor: int) -> Setting | None:
        """On or off. It pays where tensor parallelism would put the same KV cache on several GPUs."""
        tp, own = _tp(base), spelled_out(self.launch.args)
        if tp == 1 or not self._may_split(base) or own.get("enable_dp_attention"):
            return None
        if _attention_groups(base) > 1:
            return _with(base, attn_dp_size=1)
        return _with(base, attn_dp_size=tp) if self.size.cache_parts < tp else None

    def no_drafter(self, base: Try, factor: int) -> Setting | None:
        if not self.launch.drafter or _is_deterministic(base):
            return None
        return replace(base.setting, without_drafter=True)

    def _may_split(self, base: Try) -> bool:
        """Another split rounds in other ways, which a deterministic server's user would see."""
        return not (_is_on_cpu(base) or self.launch.prefill or _is_deterministic(base))

    def _split(self, base: Try, tp: int) -> Setting | None:
        """Of the same GPUs."""
        if not tp or not self._may_split(base) or self.launch.nodes > 1 or base.servers % self.launch.host_groups:
            return None
        replicas, spare = divmod(base.servers // self.launch.host_groups * _tp(base), tp)
        given = spelled_out(self.launch.args) | base.setting.args
        args: dict[str, int | float] = {"tp_size": tp}
        args |= {name: tp for name in ("ep_size", "attn_dp_size") if given.get(name) == _tp(base) > 1}
        if slots := int(number(given, "max_running_requests")):
            args["max_running_requests"] = max(1, slots * tp // _tp(base))
        groups = int(number(given | args, "attn_dp_size", default=1))
        if spare or tp % groups or not self.size.splits_over(tp // groups):
            return None
        return replace(_with(base, **args), replicas=replicas)

    def _prefill_size(self, base: Try) -> int:
        """As the flag has it. SGLang shows each group of DP attention's share."""
        given = (self.launch.prefill.args if self.launch.prefill else {}) | base.setting.args
        in_force = number(base.flags, "chunked_prefill_size") * _attention_groups(base)
        return int(number(given, "chunked_prefill_size", default=in_force))

    def _memory_flags(self, base: Try) -> dict[str, int | float]:
        """A launch chooses these two together, so a try that names one has to name the other."""
        if _is_on_cpu(base) or self.launch.prefill:
            return {}
        flags = {
            "mem_fraction_static": round(number(base.flags, "mem_fraction_static"), 3),
            "chunked_prefill_size": self._prefill_size(base),
        }
        return {name: value for name, value in flags.items() if value}


_Move = Callable[[Search, Try, int], Setting | None]

_LIFTS: dict[Limit, Sequence[_Move]] = {
    Limit.SLOTS: [Search.more_slots],
    Limit.CONCURRENCY: [Search.any_concurrency],
    Limit.POOL: [Search.more_pool_tokens, Search.attention_dp, Search.fewer_replicas, Search.more_memory],
    Limit.PREFILL: [Search.larger_prefill, Search.more_replicas],
}
_WHATEVER_THE_LIMIT: Sequence[_Move] = [
    Search.no_drafter,
    Search.more_replicas,
    Search.fewer_replicas,
    Search.attention_dp,
]
_UNDONE_BY = {"more_replicas": "fewer_replicas", "fewer_replicas": "more_replicas", "attention_dp": "attention_dp"}
_IN_STEPS = ("more_slots", "more_pool_tokens", "more_memory", "larger_prefill")


def _factor(move: str, tries: Sequence[Try]) -> int | None:
    """How large a step of this kind may be, after those that have been tried. None: it is not worth a start."""
    if any(_UNDONE_BY.get(each.move) == move and each.gain and each.gain.is_real for each in tries):
        return None
    earlier = [each for each in tries if each.move == move]
    in_vain = [each for each in earlier if not _has_paid(each, tries)]
    if not in_vain:
        return _BOLD
    went_too_far = in_vain[0].gain is None or in_vain[0].gain.is_loss
    return _CAREFUL if went_too_far and move in _IN_STEPS and in_vain == earlier[-1:] else None


def _has_paid(step: Try, tries: Sequence[Try]) -> bool:
    """By itself, or once a later try has lifted the second limit that it ran into."""
    if step.gain and step.gain.is_real and step.gain.factor >= _WORTH_ANOTHER_STEP:
        return True
    met_another_limit = step.limit != tries[step.base - 1].limit
    return met_another_limit and any(_has_paid(later, tries) for later in tries if later.base == step.number)


def _with(base: Try, **args: float) -> Setting:
    return replace(base.setting, args=base.setting.args | args)


def _tp(base: Try) -> int:
    return int(number(base.flags, "tp_size", default=1))


def _attention_groups(base: Try) -> int:
    return int(number(base.flags, "attn_dp_size", default=1))


def _is_on_cpu(base: Try) -> bool:
    return base.flags.get("device") == "cpu"


def _is_deterministic(base: Try) -> bool:
    return bool(base.flags.get("enable_deterministic_inference"))
