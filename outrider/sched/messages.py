"""Everything that roles and clients say to each other. On the wire it is msgpack."""

import hashlib
from typing import Any, Literal, Protocol, get_args

import msgspec

from outrider.errors import Failure
from outrider.outputs import FinishReason
from outrider.sched.draft import NO_DRAFT, Draft
from outrider.sched.grammar.spec import GrammarSpec, Reasoning
from outrider.sched.model_card import ModelCard

# Addresses. Scorers and proposers are "scorer/0", "proposer/0" and so on.
FRONT, SCHEDULER, SAMPLER = "front", "scheduler", "sampler"


class _Part(msgspec.Struct, array_like=True):
    pass


class _Message(msgspec.Struct, array_like=True, tag=True):
    pass


# Requests


class Sampling(_Part):
    """All that decides a request's next token, besides the model, the text so far and the grammar."""

    temperature: float = 0.0
    noise_key: int = 0  # 64 bits made from the seed and the sample index
    by_ratio: bool = False  # the acceptance rule; otherwise it is the match rule
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    min_tokens: int = 0
    end_tokens: frozenset[int] = frozenset()  # those that end the reply, held back until `min_tokens`
    logprobs: int | None = None
    prompt_logprobs: int | None = None


class RequestSpec(_Part):
    """One sample, already validated by the client."""

    id: int  # unique for its client
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = msgspec.field(default_factory=Sampling)
    stop: list[str] = []
    reasoning: Reasoning = "none"  # of a chat, whose stop strings apply only to the answer
    include_stop: bool = False
    skip_special_tokens: bool = True
    grammar: GrammarSpec | None = None
    cache_salt: str | None = None
    priority: int = 0  # lower goes first
    reply: list[int] = []  # the tokens that the client already holds, from a scheduler that was lost


class Ranked(_Part):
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
    logprobs: list[list[Ranked]] = []  # for each token: itself, then the likeliest ones
    prompt_logprobs: list[list[Ranked]] = []  # from the prompt's second token on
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
    max_draft_size: int | None = None  # the most guesses for a request that one pass verifies


class ActorInfo(_Part):
    node: str
    device: str
    pid: int


class Started(_Message):
    actor: ActorInfo


class ScorerReady(_Message):
    card: ModelCard
    weights_id: str
    capabilities: Capabilities
    num_blocks: int
    pass_seconds: dict[int, float]  # by number of rows
    max_idle_blocks: int = 0  # that prefix caching may keep; 0 turns it off
    num_states: int = 0  # slots for recurrent states, if the model has any
    max_idle_states: int = 0


class ProposerSetup(_Message):
    card: ModelCard
    first_step: int = 1  # of this scheduler


FeatureNeed = Literal["none", "last", "all"]  # the positions whose hidden states a drafter reads


class ProposerReady(_Message):
    drafters: list[str]
    feature_need: FeatureNeed = "none"


class Serving(_Message):
    card: ModelCard
    weights_id: str
    numeric_class: str


class Lost(_Message):
    """The role at this address has stopped for good."""

    address: str
    incarnation: int
    failure: Failure


class Reset(_Message):
    """There is a new scheduler. A worker drops its copies of requests and says again that it is ready."""


class Crowded(_Message):
    """Requests wait too long for a scorer."""


class Drained(_Message):
    """This scorer has no requests and will get none."""

    address: str


class Tick(_Message):
    """Wakes a role, so that it sees deadlines and finished background work."""


# A step


class Join(_Part):
    """Starts a worker's copy of a request."""

    sampling: Sampling
    num_prompt_tokens: int
    cache_salt: str | None = None
    grammar: bytes | None = None


class Update(_Part):
    """Brings a worker's copy of a request up to date."""

    key: int
    new_tokens: list[int]
    join: Join | None = None


class Preload(_Message):
    """Tells a proposer of constrained requests as they start, so that it loads their grammars during prefill."""

    updates: list[Update]


class Forget(_Message):
    updates: list[Update]


class Fed(_Part):
    """How far a request's features have been sent, less those of rejected guesses."""

    step: int | None  # that sent the last of them, if they may still be on their way
    end: int


class DraftItem(_Part):
    update: Update
    max_depth: int
    fed: Fed | None = None


class Prices(_Part):
    """What time is worth, in tokens. A guess pays if its chance is above the price of its row."""

    rows: list[float]  # of each further row, never falling; there is no room for more rows than these
    second: float

    @property
    def is_free(self) -> bool:
        """Without an adaptive budget time costs nothing, and every draft grows to its bound."""
        return not self.second


class DraftCall(_Message):
    step: int
    items: list[DraftItem]
    max_size: int  # of each draft
    trees: bool
    prices: Prices
    ahead: bool = False  # go on drafting, for the step after this one, until the next call


class Drafts(_Message):
    step: int
    drafts: dict[int, Draft]
    ahead_hits: list[bool] = []  # whether drafting ahead had foreseen each last verdict
    # For a drafter that reads features: each request's first unread position, and any from which to send them again.
    reading: dict[int, tuple[int, int | None]] = {}


MAX_UNSETTLED = 64  # rows of one request: the largest draft and the token before it


class StateUse(_Part):
    """How a pass moves a request's recurrent state from `position` up to `settled`.

    Rows from `settled` on may be rejected, so they leave only their inputs in the slot. A later pass that starts
    beyond `position` first replays the scan over as many of those as it skips.
    """

    source: int | None  # the slot to read; None at the start of a text
    position: int
    slot: int  # the slot to write
    settled: int
    saves: list[tuple[int, int]] = []  # positions on the way, each with the slot that gets a copy of the state there


class ScoreItem(_Part):
    """Rows for the committed tokens from `first_position` up to `end_position`, then for the draft."""

    update: Update
    first_position: int
    end_position: int
    num_kept_blocks: int  # of the block list that the scorer has
    new_blocks: list[int]
    draft: Draft = NO_DRAFT
    masks: bytes | None = None  # int32 words [1 + guesses, vocabulary / 32], a set bit for a legal token
    prompt_logprobs_from: int | None = None  # the first prompt position that still lacks them
    state: StateUse | None = None
    features: tuple[int, int] | None = None  # the first position for the proposer, and the one to stop before


class ScoreCall(_Message):
    step: int
    moves: list[tuple[int, int]]  # cache slots to copy first, which compact the last accepted paths
    items: list[ScoreItem]
    proposer: str | None = None  # who gets the features


class ItemFeatures(_Part):
    key: int
    first_position: int
    rows: bytes  # bfloat16: committed positions, then the guesses that may be accepted


class Features(_Message):
    """Hidden states of the target, from the scorer to the proposer."""

    step: int
    row_bytes: int
    items: list[ItemFeatures]


class RowScore(_Part):
    # Match rule: the target's choice. Ratio rule: a draw from outside the guess's support, if p has mass there.
    pick: int | None
    support_probs: list[float] = []  # ratio rule: p on the support of the guess that follows this row
    candidates: list[Ranked] = []  # logprobs of the tokens that the sampler may choose
    likeliest: list[Ranked] = []


class ItemScores(_Part):
    key: int
    draft: Draft = NO_DRAFT
    rows: dict[int, RowScore] = {}  # by row; one that no accepted path can reach is left out
    prompt_logprobs: list[list[Ranked]] = []
    failure: Failure | None = None


class Timing(_Part):
    pass_seconds: float = 0.0
    logits_seconds: float = 0.0


class Scores(_Message):
    step: int
    items: list[ItemScores]
    timing: Timing


class Verdict(_Part):
    key: int
    path: list[int] = []  # the accepted guesses
    tokens: list[int] = []  # theirs, then the target's own; none for a prompt that is not read to its end
    logprobs: list[list[Ranked]] = []
    prompt_logprobs: list[list[Ranked]] = []
    failure: Failure | None = None


class Verdicts(_Message):
    step: int
    verdicts: list[Verdict]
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
    | Crowded
    | Drained
    | Tick
    | Preload
    | Forget
    | DraftCall
    | Drafts
    | ScoreCall
    | Features
    | Scores
    | Verdicts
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
    return [_layout(argument) for argument in get_args(annotation)]


# Fields go by position, so processes understand each other only if all their messages have the same layout.
PROTOCOL = hashlib.sha256(repr(_layout(Envelope)).encode()).hexdigest()[:16]
