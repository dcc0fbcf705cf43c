"""A real server, and a scripted service for the failures that a real one will not have on demand."""

import contextlib
import json
import re
import subprocess

from prometheus_client.parser import text_string_to_metric_families

from outrider.client.handle import Handle
from outrider.errors import Failure
from outrider.protocol import messages as m
from tests.support.cluster import BIN, kill_tree, wait_until

# A long context, so that a request can outlast a test. Its generation_config.json sets a default that shows.
MODEL_OPTIONS = {"max_position_embeddings": 16384, "generation": {"do_sample": True, "top_k": 7}}
ENGINE = {"placement": "local", "num_threads": 1, "served_model_name": 'tiny "one"'}
ENGINE_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in ENGINE.items()]
MODEL = ENGINE["served_model_name"]
MESSAGES = [{"role": "user", "content": "the quick brown fox"}]
# No reply meets this schema, and only the check on the finished reply can tell.
NEVER_VALID = {"type": "string", "maxLength": 3, "pattern": "(?=a)(?=b)"}


@contextlib.contextmanager
def running_server(log, *arguments, env=None):
    """Gives the process and its URL."""
    with log.open("w") as output:
        command = [BIN / "outrider", "serve", "--port=0", *arguments]
        process = subprocess.Popen(command, stdout=output, stderr=output, env=env)
    try:
        wait_until(lambda: "/v1\n" in log.read_text() or process.poll() is not None, seconds=240)
        assert process.poll() is None, log.read_text()
        yield process, re.search(r"(http://\S+)/v1", log.read_text())[1]
    finally:
        kill_tree(process.pid)
        process.wait()


def metric(http, name, **labels):
    samples = [s for family in text_string_to_metric_families(http.get("/metrics").text) for s in family.samples]
    wanted = labels | {"model_name": MODEL}
    return sum(s.value for s in samples if s.name == name and wanted.items() <= s.labels.items())


def events(response):
    *data, last = [event.removeprefix("data: ") for event in response.text.strip().split("\n\n")]
    assert last == "[DONE]"
    return list(map(json.loads, data))


class ScriptedService:
    """Answers each sample with the next script: a list of texts, and then a finish reason or a `Failure`."""

    def __init__(self, info, *scripts, is_up=True, missing=()):
        self.missing = list(missing)
        self.info, self.scripts, self.is_up = info, list(scripts), is_up

    def handle(self):
        def connect(listener):
            self._listener = listener
            return self

        return Handle(connect)

    def send(self, message):
        if isinstance(message, m.StatusQuery) and self.is_up:
            self._listener.on_events([m.StatusReply(message.id, {"missing": self.missing})])
        elif isinstance(message, m.StatusQuery):
            self._listener.on_failure(Failure("service", "the service is gone"))
        elif isinstance(message, m.Submit):
            for spec in message.requests:
                *texts, end = self.scripts.pop(0)
                ending = {"finish_reason": end} if isinstance(end, str) else {"finish_reason": "error", "failure": end}
                steps = [m.Progress(spec.id, tokens=[5], text=text) for text in texts]
                self._listener.on_events([*steps, m.Progress(spec.id, **ending)])

    def close(self):
        pass
