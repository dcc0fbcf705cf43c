"""A batch job: it finds what earlier runs left to do, and does it."""

import asyncio
import hashlib
from collections.abc import Callable
from contextlib import ExitStack, closing

import msgspec

from outrider.batch.backlog import Backlog, Shard
from outrider.batch.lines import CustomId, Line
from outrider.batch.outputs import open_output
from outrider.batch.progress import Progress, Tally
from outrider.batch.results import FORMAT_VERSION, decode_result, encode_result, is_cut_result
from outrider.batch.runner import Runner
from outrider.batch.storage import BatchError, Location
from outrider.client.handle import Handle
from outrider.server.errors import ApiError, Json


class Job:
    """Creating one checks the input and the output, so that their faults show before a model loads."""

    def __init__(self, input_url: str, output_url: str, shard: Shard, defaults: Json) -> None:
        self._output_url = output_url
        self._defaults = defaults
        self._earlier_configs: set[str] = set()
        self._tally = Tally()
        with ExitStack() as stack:
            self._backlog = stack.enter_context(closing(Backlog(Location(input_url), shard)))
            self._output = stack.enter_context(closing(open_output(Location(output_url))))
            self._resume()
            self.close: Callable[[], None] = stack.pop_all().close

    def run(self, handle: Handle) -> str:
        """Gives the summary."""
        settings = msgspec.json.encode((handle.info.fingerprint, self._defaults), order="sorted")
        config_digest = hashlib.sha256(settings).hexdigest()[:16]
        if self._earlier_configs - {config_digest}:
            raise self._refusal("was written with another model, config or sampling flags")
        self._output.start()
        progress = Progress(self._backlog.num_lines, self._tally)

        def report(line: Line, custom_id: CustomId | None, reply: Json | ApiError) -> None:
            data = encode_result(self._backlog.digest, config_digest, line, custom_id, reply)
            self._output.write(data)
            result = decode_result(data)
            assert result, "a result that cannot be read back would block resuming"
            progress.count(result)

        def tick() -> None:
            self._output.tick()
            progress.tick()

        with closing(progress):
            asyncio.run(Runner(handle, self._defaults, report, tick).run(self._backlog))
        return progress.summary()

    def _resume(self) -> None:
        for number, data in enumerate(self._output.results(), 1):
            if not data.endswith(b"\n") and is_cut_result(data, self._backlog.digest):
                continue
            if not (result := decode_result(data)):
                raise self._refusal(f"has something other than a batch result at line {number}")
            version, input_digest, config_digest, index = result.parse_id()
            if version != FORMAT_VERSION:
                raise self._refusal(f"has format {version}, and this version writes {FORMAT_VERSION}")
            if input_digest != self._backlog.digest:
                raise self._refusal("was written for another input or shard")
            if not self._backlog.remove(index):
                raise self._refusal(f"repeats a result at line {number}")
            self._earlier_configs.add(config_digest)
            self._tally.add(result)

    def _refusal(self, fault: str) -> BatchError:
        return BatchError(f"{self._output_url} {fault}. It was left as it is: choose another output, or remove it")
