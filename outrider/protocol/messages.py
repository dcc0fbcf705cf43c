"""Everything that roles and clients say to each other. On the wire it is msgpack."""

import hashlib
from typing import Any, Literal, Protocol, get_args

import msgspec

from outrider.errors import Failure
from outrider.model_info import ModelInfo
from outrider.outputs import FinishReason
from outrider.protocol.draft import NO_DRAFT, Draft
from outrider.protocol.grammar_spec import GrammarSpec
from outrider.text.reasoning import Reasoning

# Addresses. Scorers and proposers are "scorer/0", "proposer/0" and so on.
FRONT, SCHEDULER, SAMPLER = "front", "scheduler", "sampler"


class _Part(msgspec.Struct, array_like=True):
    pass


class _Message(msgspec.Struct, array_like=True, tag=True):
    pass


# Requests


class SamplingSpec(_Part):
    """All that decides a request's next token, besides the model, the text so far and the grammar."""

    temperature: float = 0.0
    noise_key: int = 0  # 64 bits made from the seed and the sample index
    by_ratio: bool = False  # rejection sampling by p / q; otherwise a draft token must match the target's sample
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    min_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()  # EOS included; banned until `min_tokens`
    logprobs: int | None = None
    prompt_logprobs: int | None = None


class RequestSpec(_Part):
    """One sample, already validated by the client."""

    id: int  # unique for its client
    prompt: list[int]
    max_tokens: int
    sampling: SamplingSpec = msgspec.field(default_factory=SamplingSpec)
    stop: list[str] = []
    reasoning: Reasoning = "none"  # of a chat, whose stop strings apply only to the answer
    include_stop: bool = False
    skip_special_tokens: bool = True
    grammar: GrammarSpec | None = None
    cache_salt: str | None = None
    priority: int = 0  # lower goes first
    reply: list[int] = []  # the tokens that the client already holds, from a scheduler that was lost


class TokenLogprob(_Part):
    token: int
    logprob: float
    rank: int


# Clients and the scheduler


class Submit(_Message):
    requests: list[RequestSpec]


class Cancel(_Message):
    ids: list[int] | None  # None: all of the client's requests


class StatusQuery(_Message):
    id: int


class Progress(_Message):
    """What one step did for a request. Its last progress has a `finish_reason`."""

    id: int
    tokens: list[int] = []
    text: str = ""
    num_drafted: int = 0
    logprobs: list[list[TokenLogprob]] = []  # for each token: itself, then the top ones
    prompt_logprobs: list[list[TokenLogprob]] = []  # from the prompt's second token on
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    failure: Failure | None = None
    num_cached_tokens: int = 0


class StatusReply(_Message):
    id: int
    status: dict[str, Any]


class Interrupted(_Message):
    """Nothing that the client has sent so far will be answered."""

    failure: Failure


SCHEDULER_LOST = Failure("service", "the scheduler was lost")
LEASE_EXPIRED = Failure("service", "the client was silent for too long, and its requests were dropped")
RETRYABLE = (SCHEDULER_LOST, LEASE_EXPIRED)  # after these, a client submits its requests again

Event = Progress | StatusReply | Interrupted


class ToClient(_Message):
    client: str
    events: list[Event]


# Starting and failing


class Capabilities(_Part):
    """What a scorer's backend can do. The scheduler plans within it."""

    numeric_class: str  # scorers of one class give the same bits
    block_size: int
    trees: bool
    is_invariant: bool = True  # false where a vendor's compiler orders the sums
    paged: bool = True  # otherwise a block is a slot that holds a whole request
    max_draft_size: int | None = None  # the most draft tokens of a request that one forward pass verifies


class ActorInfo(_Part):
    node: str
    device: str
    pid: int


class Started(_Message):
    actor: ActorInfo


class ScorerReady(_Message):
    model_info: ModelInfo
    weights_id: str
    capabilities: Capabilities
    num_blocks: int
    pass_seconds: dict[int, float]  # by number of tokens
    max_idle_blocks: int = 0  # the size of the prefix cache
    num_states: int = 0  # slots for recurrent states, if the model has any
    max_idle_states: int = 0
    has_planned_files: bool = True  # whether the model's folder looks as it did to the launcher


class ProposerSetup(_Message):
    model_info: ModelInfo
    first_step: int = 1  # of this scheduler


HiddenStateNeed = Literal["none", "last", "all"]  # the positions whose hidden states a drafter reads


class ProposerReady(_Message):
    drafters: list[str]
    hidden_state_need: HiddenStateNeed = "none"


class Serving(_Message):
    model_info: ModelInfo
    weights_id: str
    numeric_class: str


class Lost(_Message):
    """The role at this address has stopped for good."""

    address: str
    incarnation: int
    failure: Failure


class Reset(_Message):
    """There is a new scheduler. A worker drops its copies of requests and says again that it is ready."""


class ScaleUpRequest(_Message):
    """Requests wait too long for a scorer."""


class Drained(_Message):
    """This scorer has no requests and will get none."""

    address: str


class Tick(_Message):
    """Wakes a role, so that it sees deadlines and finished background work."""


# A step


class NewRequestData(_Part):
    """Starts a worker's copy of a request."""

    sampling: SamplingSpec
    num_prompt_tokens: int
    cache_salt: str | None = None
    grammar: bytes | None = None


class RequestUpdate(_Part):
    """Brings a worker's copy of a request up to date."""

    key: int  # the request's id within one scheduler
    new_tokens: list[int]
    new_request: NewRequestData | None = None


class Preload(_Message):
    """Tells a proposer of constrained requests as they start, so that it loads their grammars during prefill."""

    updates: list[RequestUpdate]


class FinishedRequests(_Message):
    updates: list[RequestUpdate]


class HiddenStatesSent(_Part):
    """How far a request's hidden states have been sent to the proposer, less those of rejected draft tokens."""

    step: int | None  # that sent the last of them, if they may still be on their way
    end: int


class HiddenStatesRead(_Part):
    first_uncomputed: int  # the first position that the draft head has yet to read
    resend_from: int | None  # if some did not arrive


class DraftRequest(_Part):
    update: RequestUpdate
    max_depth: int
    hidden_states_sent: HiddenStatesSent | None = None


class Prices(_Part):
    """What time costs, in output tokens. A draft token pays if its chance of acceptance is above its price."""

    per_token: list[float]  # of each further token to verify, never falling; there is no room for more than these
    per_second: float
    is_free: bool = False  # with a fixed draft length, every draft grows to its bound whatever that costs


class DraftBatch(_Message):
    """`actors.proposer.Proposer` answers with `Drafts`."""

    step: int
    items: list[DraftRequest]
    max_size: int  # of each draft
    trees: bool
    prices: Prices
    ahead: bool = False  # go on drafting for the next step, until the next batch comes


class Drafts(_Message):
    step: int
    drafts: dict[int, Draft]
    ahead_hits: list[bool] = []  # whether drafting ahead had foreseen each request's last accepted tokens
    hidden_states_read: dict[int, HiddenStatesRead] = {}


MAX_UNVERIFIED = 64  # tokens of one request in a forward pass: the largest draft and the token before it


class StateUpdate(_Part):
    """How a forward pass moves a request's recurrent state from `position` up to `verified`.

    Tokens from `verified` on may be rejected, so they leave only their inputs in the slot. A later pass that starts
    beyond `position` first replays the scan over as many of those as it skips.
    """

    source: int | None  # the slot to read; None at the start of a text
    position: int
    slot: int  # the slot to write
    verified: int
    saves: list[tuple[int, int]] = []  # positions on the way, each with the slot that gets a copy of the state there


class ScoreRequest(_Part):
    """The committed tokens from `first_position` up to `end_position`, and then the draft."""

    update: RequestUpdate
    first_position: int
    end_position: int
    num_kept_blocks: int  # of the block table that the scorer has
    new_blocks: list[int]
    draft: Draft = NO_DRAFT
    masks: bytes | None = None  # int32 words [1 + draft tokens, vocabulary / 32], a set bit for a legal token
    prompt_logprobs_from: int | None = None  # the first prompt position that still lacks them
    state: StateUpdate | None = None
    hidden_states: tuple[int, int] | None = None  # the first position for the proposer, and the one to stop before


class ScoreBatch(_Message):
    """`actors.scorer.Scorer` sends `Scores` to `actors.sampler.Sampler`, which answers with `VerifyResults`."""

    step: int
    moves: list[tuple[int, int]]  # KV cache slots to copy first, which compact the last accepted paths
    items: list[ScoreRequest]
    proposer: str | None = None  # who gets the hidden states


class RequestHiddenStates(_Part):
    key: int
    first_position: int
    data: bytes  # bfloat16: committed positions, then the draft tokens that may be accepted


class HiddenStates(_Message):
    """The target's, from the scorer to the proposer."""

    step: int
    token_bytes: int
    items: list[RequestHiddenStates]


class PositionScore(_Part):
    """What the sampler needs of the target's logits at one position."""

    # The target's sample. Under the ratio rule it is from outside the draft's support, if p has mass there.
    sampled: int | None
    support_probs: list[float] = []  # ratio rule: p on the support of the draft token that follows
    candidates: list[TokenLogprob] = []  # logprobs of the tokens that the sampler may choose
    top_logprobs: list[TokenLogprob] = []


class RequestScores(_Part):
    key: int
    draft: Draft = NO_DRAFT
    # 0 follows the committed tokens, and i + 1 follows draft token i. One that cannot be reached is left out.
    positions: dict[int, PositionScore] = {}
    prompt_logprobs: list[list[TokenLogprob]] = []
    failure: Failure | None = None


class Timing(_Part):
    pass_seconds: float = 0.0
    logits_seconds: float = 0.0


class Scores(_Message):
    step: int
    items: list[RequestScores]
    timing: Timing


class VerifyResult(_Part):
    key: int
    path: list[int] = []  # the indices of the accepted draft tokens
    tokens: list[int] = []  # those tokens, then the bonus token; none until the prefill is complete
    logprobs: list[list[TokenLogprob]] = []
    prompt_logprobs: list[list[TokenLogprob]] = []
    failure: Failure | None = None


class VerifyResults(_Message):
    step: int
    results: list[VerifyResult]
    timing: Timing


Message = (
    Submit
    | Cancel
    | StatusQuery
    | ToClient
    | Started
    | ScorerReady
    | ProposerSetup
    | ProposerReady
    | Serving
    | Lost
    | Reset
    | ScaleUpRequest
    | Drained
    | Tick
    | Preload
    | FinishedRequests
    | DraftBatch
    | Drafts
    | ScoreBatch
    | HiddenStates
    | Scores
    | VerifyResults
)


class Envelope(_Part):
    sender: str  # an address, or a client's id
    incarnation: int  # rises each time the sender is replaced
    to: str
    message: Message


class Send(Protocol):
    """Posts a message without waiting. Safe from any thread."""

    def __call__(self, to: str, message: Message, /) -> None: ...


encode = msgspec.msgpack.encode
decode_envelope = msgspec.msgpack.Decoder(Envelope).decode


def _layout(annotation: Any) -> list[Any]:
    if isinstance(annotation, type) and issubclass(annotation, msgspec.Struct):
        return [annotation.__name__, [(each.name, _layout(each.type)) for each in msgspec.structs.fields(annotation)]]
    return [_layout(argument) for argument in get_args(annotation)] or [getattr(annotation, "__name__", annotation)]


# Fields go by position, so processes understand each other only if all their messages have the same layout.
PROTOCOL = hashlib.sha256(repr(_layout(Envelope)).encode()).hexdigest()[:16]
