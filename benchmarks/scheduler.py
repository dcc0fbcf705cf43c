"""A simulation: the real scheduler with made-up workers that answer at once. Only the scheduler is timed."""

import argparse
import random
import time
from collections import Counter, deque

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from outrider.actors.sampler import rejection_sample
from outrider.model_info import ModelInfo
from outrider.protocol import messages as m
from outrider.protocol.draft import Draft
from outrider.sched.context import SchedulerSpec
from outrider.sched.scheduler import Scheduler

VOCAB_SIZE, RIGHT, WRONG = 70_000, 69_000, 69_001  # ids that take as many bytes as a large model's


def model_info() -> ModelInfo:
    pieces = [*pre_tokenizers.ByteLevel.alphabet(), *(f"t{index}" for index in range(256, VOCAB_SIZE))]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    return ModelInfo(tokenizer.to_str(), {}, {}, VOCAB_SIZE, 4096, (0,), {})


class Simulation:
    def __init__(self, num_scorers: int, draft_size: int) -> None:
        self.seconds = 0.0  # in the scheduler, with its decoding and encoding of messages
        self.num_tokens = 0
        self.sizes: Counter[str] = Counter()  # of the largest message of each kind
        self._random = random.Random(0)
        self._mail: deque[tuple[str, bytes]] = deque()
        scorers = [f"scorer/{index}" for index in range(num_scorers)]
        spec = SchedulerSpec(scorers, max_num_batched_tokens=2048, num_speculative_tokens=draft_size, adaptive=False)
        self.scheduler = Scheduler(spec, lambda to, message: self.post(m.SCHEDULER, to, message))
        ready = m.ScorerReady(model_info(), "weights", m.Capabilities("simulated", 32, True), 20_000, {1: 0.01})
        for scorer in scorers:
            self.post(scorer, m.SCHEDULER, ready)
        self.post("proposer/0", m.SCHEDULER, m.ProposerReady(["simulated"]))
        self._deliver_all()

    def run(self, num_requests: int, num_tokens: int) -> None:
        self.seconds, self.num_tokens = 0.0, 0
        self.sizes.clear()
        prompts = [self._random.choices(range(VOCAB_SIZE), k=32) for _ in range(num_requests)]
        specs = [m.RequestSpec(id_, prompt, num_tokens) for id_, prompt in enumerate(prompts)]
        self.post("client", m.SCHEDULER, m.Submit(specs))
        self._deliver_all()

    def post(self, sender: str, to: str, message: m.Message) -> None:
        self._mail.append((to, m.encode(m.Envelope(sender, 0, to, message))))

    def _deliver_all(self) -> None:
        while self._mail:
            to, data = self._mail.popleft()
            started = time.process_time()
            envelope = m.decode_envelope(data)
            if to == m.SCHEDULER:
                self.scheduler.handle(envelope)
                self.seconds += time.process_time() - started
            else:
                self._answer(to, envelope.message)
            kind = type(envelope.message).__name__
            self.sizes[kind] = max(self.sizes[kind], len(data))

    def _answer(self, address: str, message: m.Message) -> None:
        match message:
            case m.DraftBatch():
                drafts = {item.update.key: self._draft(min(item.max_depth, message.max_size)) for item in message.items}
                self.post(address, m.SCHEDULER, m.Drafts(message.step, drafts))
            case m.ScoreBatch():
                self.post(address, m.SAMPLER, m.Scores(message.step, list(map(_scores, message.items)), m.Timing()))
            case m.Scores():
                results = [rejection_sample(item, self._random) for item in message.items]
                self.post(address, m.SCHEDULER, m.VerifyResults(message.step, results, message.timing))
            case m.ToClient():
                self.num_tokens += sum(len(event.tokens) for event in message.events if isinstance(event, m.Progress))

    def _draft(self, size: int) -> Draft:
        return Draft(self._random.choices([RIGHT, WRONG], [7, 3], k=size), list(range(-1, size - 1)), [0] * size)


def _scores(item: m.ScoreRequest) -> m.RequestScores:
    num_positions = len(item.draft) + 1 if item.end_position >= 32 else 0
    return m.RequestScores(item.update.key, item.draft, dict.fromkeys(range(num_positions), m.PositionScore(RIGHT)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--scorers", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=128)
    args = parser.parse_args()
    for draft_size in (0, 5, 31):
        simulation = Simulation(args.scorers, draft_size)
        simulation.run(1, args.tokens)
        step = {kind: size for kind, size in simulation.sizes.items() if kind not in ("Submit", "FinishedRequests")}
        print(f"drafts of {draft_size}: at most {sum(step.values())} bytes a step for one request {step}")
        if draft_size <= 5:
            simulation.run(args.streams, args.tokens)
            print(f"  {args.streams} requests: {simulation.num_tokens / simulation.seconds:,.0f} tokens a CPU second")
        simulation.scheduler.close()


if __name__ == "__main__":
    main()
