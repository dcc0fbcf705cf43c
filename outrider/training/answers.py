"""Has the target answer the requests, as a batch job, which can be resumed."""

import json
import random
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from outrider.batch.backlog import Shard
from outrider.batch.job import Job
from outrider.batch.request_file import TaskRequest, interleave, read_by_task
from outrider.config import Config
from outrider.errors import ConfigError
from outrider.llm import LLM
from outrider.training.recording import Answered

_DEFAULT_MAX_TOKENS = 256
_TEMPERATURE = 0.8
_ENOUGH_ANSWERS, _MAX_ANSWERS_EACH = 2000, 8
_HELD_BACK_SHARE, _MAX_HELD_BACK = 0.1, 100
_OVERRIDDEN = ("model", "n", "seed", "logprobs", "top_logprobs", "prompt_logprobs", "stream_options")


def read_requests(files: Sequence[Path]) -> list[TaskRequest]:
    """Without repeats, which could be both learned and held back. A logged chat loses its last reply."""
    requests = {}
    for request in (request for file in files for request in interleave(read_by_task(file).values())):
        match request.body:
            case {"messages": [*earlier, {"role": "assistant"}]} if not request.body.get("continue_final_message"):
                request.body["messages"] = earlier
        requests[json.dumps(request.body, sort_keys=True)] = request
    return list(requests.values())


def choose_held_back(num_requests: int) -> set[int]:
    count = min(max(1, round(_HELD_BACK_SHARE * num_requests)), _MAX_HELD_BACK)
    return set(random.Random(0).sample(range(num_requests), count))


def batch_lines(requests: Sequence[TaskRequest], held_back: set[int], answers_each: int | None) -> str:
    """Each request is answered greedily. Those to learn from are also sampled, so that few requests make much text."""
    answers_each = answers_each or min(_MAX_ANSWERS_EACH, -(-_ENOUGH_ANSWERS // len(requests)))
    lines = []
    for number, request in enumerate(requests):
        body = {key: value for key, value in request.body.items() if key not in _OVERRIDDEN}
        samplings: dict[str, dict[str, Any]] = {"greedy": {"temperature": 0}}
        if number not in held_back and answers_each > 1:
            samplings["sampled"] = {"temperature": _TEMPERATURE, "seed": number, "n": answers_each - 1}
        for name, sampling in samplings.items():
            sent = body | sampling | {"return_token_ids": True}
            lines.append(json.dumps({"custom_id": f"{number}-{name}", "url": request.path, "body": sent}) + "\n")
    return "".join(lines)


def answer(config: Config, lines: Path, results: Path) -> None:
    defaults = {"max_tokens": _DEFAULT_MAX_TOKENS}
    with closing(Job(str(lines), str(results), Shard(), defaults)) as job, LLM(config) as llm:
        print(job.run(llm))


def read_answers(results: Path) -> dict[int, Answered]:
    """By request, without repeats and without the requests that failed."""
    answered: dict[int, Answered] = {}
    errors: list[dict[str, Any]] = []
    for result in sorted(map(json.loads, results.read_bytes().splitlines()), key=lambda result: result["custom_id"]):
        errors += filter(None, [result["error"]])
        reply = {} if result["error"] else result["response"]["body"]
        for choice in reply.get("choices", ()):
            prompt = choice.get("prompt_token_ids") or reply["prompt_token_ids"]
            request = answered.setdefault(int(result["custom_id"].partition("-")[0]), Answered(prompt, []))
            if prompt == request.prompt and choice["token_ids"] not in request.answers:
                request.answers.append(choice["token_ids"])
    if errors:
        problem = f"{len(errors)} of the lines in {results} failed. The first: {errors[0]['message']}"
        if len(errors) > len(answered):
            raise ConfigError(problem)
        print(f"Leaving some out, since {problem}")
    return answered
