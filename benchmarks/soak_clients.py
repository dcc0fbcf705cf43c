"""The clients of `soak.py`. Each method is one errand, which raises if the service gets anything wrong."""

import asyncio
import contextlib
import json
import random
from collections.abc import Awaitable, Callable
from typing import Any

import httpx2

from outrider import InvalidRequestError, SamplingParams, connect
from outrider.client.handle import Handle

Json = dict[str, Any]

MAX_MODEL_LEN = 256
_WORDS = 'the quick brown fox and other thing then there {"name": "value"} 10 é 海'.split()  # noqa: SIM905
_BAD_REQUESTS: list[tuple[list[int], Json]] = [
    ([], {}),
    ([5] * (MAX_MODEL_LEN + 1), {}),
    ([10**7], {}),
    ([5], {"logit_bias": {10**7: 1}}),
    ([5], {"structured_outputs": {"regex": "(a"}}),
    ([5], {"structured_outputs": {"grammar": "root ::= missing"}}),
    ([5], {"structured_outputs": {"json": {"type": "nothing"}}}),
]
_BAD_BODIES = [b"", b"[]", b'{"prompt": "a', b"\xff", b'{"prompt": "a", "temperature": -1}', b'{"prompt": "a", "x": 1}']


class Clients:
    """Every prompt is new, and `plain` decodes it again without drafts, cache hits or Ray."""

    def __init__(self, llm: Handle, name: str, http: httpx2.AsyncClient, plain: Handle, seed: int) -> None:
        self._llm, self._name, self._http, self._plain = llm, name, http, plain
        self._random = random.Random(seed)
        self._prefixes = [self._text(length) for length in (0, 0, 14, 20, 26)]

    def errands(self, count: int) -> list[Callable[[], Awaitable[None]]]:
        weights = {
            self.handle_reply: 4,
            self.handle_stream: 4,
            self.http_reply: 3,
            self.http_stream: 3,
            self.http_chat: 2,
            self.handle_crowd: 0.5,
            self.new_handle: 0.5,
            self.handle_cancel: 2,
            self.http_drop: 2,
            self.http_half_request: 0.5,
            self.handle_bad_input: 1,
            self.http_bad_input: 1,
        }
        return self._random.choices(list(weights), list(weights.values()), k=count)

    # Replies

    async def handle_reply(self) -> None:
        await self._generate(self._llm, self._prompt(), self._fields())

    async def handle_crowd(self) -> None:
        """The samples all start, and then outgrow the cache."""
        fields = {"n": 8, "max_tokens": 70, "ignore_eos": True, "seed": self._random.getrandbits(31)}
        await self._generate(self._llm, self._text(2), fields)

    async def handle_stream(self) -> None:
        prompt, fields = self._prompt(), self._fields()
        deltas = self._llm.astream(prompt, SamplingParams(**fields))
        await self._compare(prompt, fields, [vars(delta) async for delta in deltas])

    async def http_reply(self) -> None:
        prompt, fields = self._prompt(), self._fields()
        await self._compare(prompt, fields, await self._choices("/v1/completions", _body(prompt, fields)))

    async def http_stream(self) -> None:
        prompt, fields = self._prompt(), self._fields()
        response = await self._http.post("/v1/completions", json=_body(prompt, fields) | {"stream": True})
        *events, last = [event.removeprefix("data: ") for event in response.text.strip().split("\n\n")]
        _expect(last, "[DONE]", prompt, fields)
        await self._compare(prompt, fields, [choice for event in events for choice in json.loads(event)["choices"]])

    async def http_chat(self) -> None:
        messages, fields = [{"role": "user", "content": self._prompt()}], self._fields() | {"logprobs": None}
        choices = await self._choices("/v1/chat/completions", {"messages": messages, **fields})
        [plain] = await self._plain.achat(messages, SamplingParams(**fields))
        texts = [choice["message"]["content"] or "" for choice in choices]
        _expect(texts, [sample.text for sample in plain.outputs], messages, fields)

    async def new_handle(self) -> None:
        llm = await asyncio.to_thread(connect, self._name)
        try:
            await self._generate(llm, self._prompt(), self._fields())
        finally:
            await asyncio.to_thread(llm.close)

    # Clients that leave

    async def handle_cancel(self) -> None:
        await self._give_up(self._llm.agenerate(self._prompt(), SamplingParams(**self._long_fields())))

    async def http_drop(self) -> None:
        body = _body(self._prompt(), self._long_fields()) | {"stream": self._random.random() < 0.5}
        await self._give_up(self._http.post("/v1/completions", json=body))

    async def http_half_request(self) -> None:
        _, writer = await asyncio.open_connection(self._http.base_url.host, self._http.base_url.port)
        writer.write(b'POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{"prompt"')
        writer.close()
        await writer.wait_closed()

    # Bad input

    async def handle_bad_input(self) -> None:
        tokens, fields = self._random.choice(_BAD_REQUESTS)
        with contextlib.suppress(InvalidRequestError):
            await self._llm.agenerate({"prompt_token_ids": tokens}, SamplingParams(**fields))
            raise AssertionError(f"{tokens} with {fields} was not refused")

    async def http_bad_input(self) -> None:
        bodies = [json.dumps(_body(tokens, fields)).encode() for tokens, fields in _BAD_REQUESTS]
        body = self._random.choice(bodies + _BAD_BODIES)
        response = await self._http.post("/v1/completions", content=body, headers={"Content-Type": "application/json"})
        _expect(response.status_code, 400, body, response.text)

    async def _generate(self, llm: Handle, prompt: str, fields: Json) -> None:
        [output] = await llm.agenerate(prompt, SamplingParams(**fields))
        [plain] = await self._plain.agenerate(prompt, SamplingParams(**fields))
        _expect(output.outputs, plain.outputs, prompt, fields)
        _expect([sample.error for sample in output.outputs if sample.error], [], prompt, fields)

    async def _choices(self, path: str, body: Json) -> list[Json]:
        response = await self._http.post(path, json=body)
        _expect(response.status_code, 200, body, response.text)
        return response.json()["choices"]

    async def _compare(self, prompt: str, fields: Json, pieces: list[Json]) -> None:
        [plain] = await self._plain.agenerate(prompt, SamplingParams(**fields))
        _expect(_joined(pieces), _joined([vars(sample) for sample in plain.outputs]), prompt, fields)

    async def _give_up(self, request: Awaitable[Any]) -> None:
        """At any stage: queued, compiling, in prefill, decoding or preempted."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(request, self._random.expovariate(5))

    def _text(self, num_words: int) -> str:
        return " ".join(self._random.choices(_WORDS, k=num_words))

    def _prompt(self) -> str:
        return self._random.choice(self._prefixes) + self._text(self._random.randint(1, 8))

    def _fields(self) -> Json:
        pick, size = self._random.choice, self._random.randint(1, 12)
        sampled = {"temperature": pick([0.5, 1.0]), "seed": self._random.getrandbits(31), "n": pick([1, 1, 2, 3])}
        schema = {"type": "object", "properties": {"name": {"type": "string", "maxLength": size}}, "required": ["name"]}
        constraint = pick([{"json": schema}, {"regex": f"([a-m][0-9]é){{{size}}}"}, {"choice": _WORDS[:size]}])
        return (
            {"max_tokens": self._random.randint(1, 64), "logprobs": pick([None, 0, 2])}
            | pick([{"temperature": 0}, sampled, sampled | {"top_k": 20, "top_p": 0.9}])
            | pick([{}, {"frequency_penalty": 0.4, "repetition_penalty": 1.2}])
            | pick([{"ignore_eos": True}, {"stop": ["e", self._text(2)]}, {"structured_outputs": constraint}])
        )

    def _long_fields(self) -> Json:
        return self._fields() | {"max_tokens": MAX_MODEL_LEN}


def _body(prompt: str | list[int], fields: Json) -> Json:
    return {"prompt": prompt, "return_token_ids": True, **fields}


def _joined(pieces: list[Json]) -> dict[int, tuple[str, list[int], str | None]]:
    """Each sample's text, tokens and finish reason, from deltas, choices or whole samples."""
    samples: dict[int, tuple[str, list[int], str | None]] = {}
    for piece in pieces:
        text, tokens, _ = samples.get(piece["index"], ("", [], None))
        samples[piece["index"]] = (text + piece["text"], tokens + piece["token_ids"], piece["finish_reason"])
    return samples


def _expect(found: object, expected: object, *request: object) -> None:
    if found != expected:
        raise AssertionError(f"{request} gave {found!r}, and not {expected!r}")
