"""Drives the scheduler with made-up workers: no model, no threads, and any order of delivery."""

import collections
import functools
import random
import zlib

from outrider.actors.sampler import rejection_sample
from outrider.model_info import ModelInfo
from outrider.protocol import messages as m
from outrider.protocol.draft import ROOT, Draft
from outrider.sched.context import SchedulerSpec
from outrider.sched.scheduler import Scheduler

EOS, BLOCK_SIZE, MAX_MODEL_LEN = 0, 4, 48


@functools.cache
def tiny_model_info():
    from tests.support.tiny import VOCAB_SIZE, make_tokenizer

    return ModelInfo(make_tokenizer().backend_tokenizer.to_str(), {}, {}, VOCAB_SIZE, MAX_MODEL_LEN, (EOS,), {})


def next_token(context):
    """The made-up target. It depends on every token before, so any slip in the cache shows."""
    return zlib.crc32(repr(list(context)).encode()) % 23


def plain_reply(spec, model=next_token):
    tokens = []
    while len(tokens) < spec.max_tokens and not (tokens and tokens[-1] in spec.sampling.stop_token_ids):
        tokens.append(model(spec.prompt + tokens))
    return tokens


class Worker:
    def __init__(self, simulation, address, incarnation):
        self.simulation, self.address, self.incarnation = simulation, address, incarnation
        self.tokens = {}

    def send(self, to, message):
        self.simulation.post(self.address, self.incarnation, to, message)

    def update(self, update):
        if update.new_request:
            self.tokens[update.key] = []
        self.tokens[update.key] += update.new_tokens
        return self.tokens[update.key]

    def handle(self, message):
        if isinstance(message, m.FinishedRequests):
            for update in message.updates:
                del self.tokens[update.key]
        elif isinstance(message, m.Preload):
            for update in message.updates:
                self.update(update)
        else:
            self.work(message)


class FakeScorer(Worker):
    """Its KV cache holds tokens, and it reads each token's context back through the block table."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.cache, self.blocks = {}, collections.defaultdict(list)

    def work(self, batch):
        for source, target in batch.moves:
            self.cache[target] = self.cache[source]
        num_tokens = sum(item.end_position - item.first_position + len(item.draft) for item in batch.items)
        assert 0 < num_tokens <= self.simulation.spec.max_num_batched_tokens
        results = [rejection_sample(self.score(item), self.simulation.random) for item in batch.items]
        message = m.VerifyResults(batch.step, results, m.Timing(0.01, 0.0))
        if self.simulation.has_sampler:
            self.simulation.post(m.SAMPLER, self.simulation.sampler_incarnation, m.SCHEDULER, message)

    def score(self, item):
        tokens, blocks = self.update(item.update), self.blocks[item.update.key]
        blocks[item.num_kept_blocks :] = item.new_blocks

        def address(slot):
            return blocks[slot // BLOCK_SIZE] * BLOCK_SIZE + slot % BLOCK_SIZE

        new_tokens = tokens[item.first_position : item.end_position] + item.draft.tokens
        for slot, token in enumerate(new_tokens, item.first_position):
            self.cache[address(slot)] = token
        if item.end_position < len(tokens):
            return m.RequestScores(item.update.key)
        context = [self.cache[address(slot)] for slot in range(item.end_position)]
        sampled = (self.simulation.model([*context, *path]) for path in item.draft.paths())
        return m.RequestScores(item.update.key, item.draft, dict(enumerate(map(m.PositionScore, sampled))))


class FakeProposer(Worker):
    """Drafts random trees in which each draft token is right with the probability `accuracy`."""

    def work(self, batch):
        if isinstance(batch, m.ProposerSetup):
            self.send(m.SCHEDULER, m.ProposerReady(["fake"]))
        else:
            drafts = {
                item.update.key: self.draft(self.update(item.update), item.max_depth, batch) for item in batch.items
            }
            self.send(m.SCHEDULER, m.Drafts(batch.step, drafts))

    def draft(self, tokens, max_depth, batch):
        generator, paths, parents = self.simulation.random, [()], []
        for _ in range(batch.max_size):
            parent = generator.randrange(len(paths)) if batch.trees and generator.random() < 0.5 else len(paths) - 1
            right = self.simulation.model([*tokens, *paths[parent]])
            path = (*paths[parent], right if generator.random() < self.simulation.accuracy else generator.randrange(23))
            if len(path) <= max_depth and path not in paths:
                paths.append(path)
                parents.append(parent + ROOT)
        return Draft([path[-1] for path in paths[1:]], parents, [0] * len(parents))


class Simulation:
    def __init__(
        self,
        seed=0,
        num_scorers=1,
        num_blocks=12,
        max_idle_blocks=0,
        accuracy=0.7,
        model=next_token,
        model_info=None,
        **spec,
    ):
        self.random = random.Random(seed)
        self.accuracy, self.model, self.now = accuracy, model, 0.0
        self.links = collections.defaultdict(collections.deque)
        self.events = collections.defaultdict(list)
        self.workers = {}
        self.sampler_incarnation, self.has_sampler = -1, False
        self.to_front = []
        self.ready = m.ScorerReady(
            model_info=model_info or tiny_model_info(),
            weights_id="weights",
            capabilities=m.Capabilities("fake", BLOCK_SIZE, trees=True),
            num_blocks=num_blocks,
            pass_seconds={1: 0.01, 16: 0.011},
            max_idle_blocks=max_idle_blocks,
        )
        addresses = [*(f"scorer/{index}" for index in range(num_scorers)), "proposer/0"]
        self.spec = SchedulerSpec(
            [*addresses, m.SAMPLER], **{"num_speculative_tokens": 5, "trees": spec.get("adaptive", True)} | spec
        )
        self.scheduler = Scheduler(self.spec, functools.partial(self.post, m.SCHEDULER, 0), lambda: self.now)
        for address in addresses:
            self.start(address)
        self.replace_sampler()
        self.deliver_all()

    def start(self, address, incarnation=0, ready=None):
        worker = (FakeScorer if address.startswith("scorer") else FakeProposer)(self, address, incarnation)
        self.workers[address] = worker
        if isinstance(worker, FakeScorer):
            worker.send(m.SCHEDULER, ready or self.ready)
        worker.send(m.SCHEDULER, m.Started(m.ActorInfo("here", "cpu", 1)))

    def kill(self, address):
        """What the worker has sent may still arrive, but what was sent to it is lost."""
        incarnation = self.workers.pop(address).incarnation
        self.tell(m.Lost(address, incarnation, m.Failure("service", "killed")), m.FRONT)
        self.links.pop((m.SCHEDULER, 0, address), None)
        return incarnation

    def replace(self, address):
        self.start(address, self.kill(address) + 1)

    def kill_sampler(self):
        """Steps that are scored before the next one starts are lost too."""
        self.has_sampler = False
        self.tell(m.Lost(m.SAMPLER, self.sampler_incarnation, m.Failure("service", "killed")), m.FRONT)

    def replace_sampler(self):
        """The steps that it held are lost, and the new one's first message may arrive before `Lost`."""
        self.links.pop((m.SAMPLER, self.sampler_incarnation, m.SCHEDULER), None)
        self.sampler_incarnation, self.has_sampler = self.sampler_incarnation + 1, True
        self.post(m.SAMPLER, self.sampler_incarnation, m.SCHEDULER, m.Started(m.ActorInfo("here", "cpu", 1)))

    def wait(self, seconds):
        self.now += seconds
        self.tell(m.Tick())

    def post(self, sender, incarnation, to, message):
        self.links[sender, incarnation, to].append(m.encode(m.Envelope(sender, incarnation, to, message)))

    def tell(self, message, sender="client"):
        self.scheduler.handle(m.Envelope(sender, 0, m.SCHEDULER, message))

    def deliver_one(self, repeat=False, skip=None):
        """Each link keeps its order, and the links race."""
        busy = [link for link, queue in self.links.items() if queue and link[2] != skip]
        if not busy:
            return False
        envelope = m.decode_envelope(self.links[self.random.choice(busy)].popleft())
        if envelope.to == m.SCHEDULER:
            for _ in range(1 + (repeat and isinstance(envelope.message, m.Drafts | m.VerifyResults))):
                self.scheduler.handle(envelope)
        elif envelope.to != m.FRONT:
            self.workers[envelope.to].handle(envelope.message)
        elif isinstance(envelope.message, m.ToClient):
            for event in envelope.message.events:
                self.events[event.id].append(event)
        else:
            self.to_front.append(envelope.message)
        return True

    def deliver_all(self, skip=None):
        for _ in range(20_000):
            if not self.deliver_one(skip=skip):
                return
        raise AssertionError("the messages never stop")

    def status(self):
        self.tell(m.StatusQuery(-1))
        self.deliver_all()
        return self.events.pop(-1)[0].status

    def tokens(self, id_):
        return [token for event in self.events[id_] for token in event.tokens]
