"""What the generate step asks the client for, and what it gets back."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tracemill.dataset.records import FinishReason
from tracemill.model.chat import Chat
from tracemill.model.messages import Ids, Message, ParsedCalls, Tools
from tracemill.recipe.sampling import Sampling


def no_ids() -> Ids:
    return np.empty(0, np.int32)


@dataclass(frozen=True)
class CutReply:
    """A stored reply that ended at its cap, or in a loop, and is now to go on."""

    record: str
    session: str
    prompt_ids: Ids
    output_ids: Ids


@dataclass(frozen=True, kw_only=True)
class ReplyRequest:
    conversation: str
    key: str
    chat: Chat  # in the thinking mode of the prompt
    messages: tuple[Message, ...]
    tools: Tools
    sampling: Sampling
    seed: int
    continues: CutReply | None
    preferred_session: str | None  # whose server has the conversation so far in its cache
    has_failed_before: bool  # in an earlier run, so another failure says nothing about the server


@dataclass(frozen=True, kw_only=True)
class Reply:
    """A finished reply, or the reason why the request can't have one."""

    finish_reason: FinishReason
    session: str  # that made the last ids
    prompt_ids: Ids
    output_ids: Ids = field(default_factory=no_ids)
    earlier_sessions: tuple[str, ...] = ()
    parsed: ParsedCalls | None = None
    logprobs: Sequence[float] = ()  # of the first ids, if the reply is in the replay proof's sample
    lost_tokens: int = 0
    error: str | None = None
