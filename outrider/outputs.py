"""What a caller gets back. Shapes follow vLLM's."""

from dataclasses import dataclass, field
from typing import Literal

from outrider.errors import Failure

FinishReason = Literal["stop", "length", "error"]


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int  # 1 for the most probable token
    decoded_token: str


# By token id. The chosen token comes first, then the top tokens by rank.
TokenLogprobs = dict[int, Logprob]


@dataclass
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON text


@dataclass(frozen=True)
class ToolCallDelta:
    """A piece of the call at `index`. Only its first piece has an id and a name."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""


@dataclass
class RequestMetrics:
    time_to_first_token: float = 0.0  # seconds since the request was made
    decode_time: float = 0.0  # seconds from the first token to the last
    tokens_per_second: float = 0.0  # over `decode_time`, all samples together
    num_draft_tokens: int = 0
    spec_token_acceptance_counts: list[int] = field(default_factory=list)  # [i]: steps that gave more than i tokens


@dataclass
class Delta:
    """What one step added to the sample at `index`. A sample's last delta has a `finish_reason`."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] | None = None
    prompt_logprobs: list[TokenLogprobs | None] | None = None  # whole, on the first delta of sample 0
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    error: Failure | None = None


@dataclass
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] | None = None
    cumulative_logprob: float | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # the stop string or stop token id, if one ended the reply
    error: Failure | None = None  # why, when `finish_reason` is "error"


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[TokenLogprobs | None] | None = None
    metrics: RequestMetrics = field(default_factory=RequestMetrics)
    num_cached_tokens: int = 0
    finished: bool = False
