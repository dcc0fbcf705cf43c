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
from outrider.batch.rows import FORMAT_VERSION, encode_row, is_cut_row, read_stamp
from outrider.batch.runner import Runner
from outrider.batch.storage import BatchError, Location
from outrider.client.handle import Handle
from outrider.server.errors import ApiError, Json


class Job:
    """Making one checks the input and the output, so that their faults show before a model loads."""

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
        decides_rows = msgspec.json.encode((handle.info.fingerprint, self._defaults), order="sorted")
        config_digest = hashlib.sha256(decides_rows).hexdigest()[:16]
        if self._earlier_configs - {config_digest}:
            raise self._refusal("was written with another model, config or sampling flags")
        self._output.start()
        progress = Progress(self._backlog.num_lines, self._tally)

        def report(line: Line, custom_id: CustomId | None, result: Json | ApiError) -> None:
            row = encode_row(self._backlog.digest, config_digest, line, custom_id, result)
            self._output.write(row)
            stamp = read_stamp(row)
            assert stamp, "a row that cannot be read back would block resuming"
            progress.count(stamp)

        def tick() -> None:
            self._output.tick()
            progress.tick()

        with closing(progress):
            asyncio.run(Runner(handle, self._defaults, report, tick).run(self._backlog))
        return progress.summary()

    def _resume(self) -> None:
        for number, row in enumerate(self._output.rows(), 1):
            if not row.endswith(b"\n") and is_cut_row(row, self._backlog.digest):
                continue
            stamp = read_stamp(row)
            if stamp is None:
                raise self._refusal(f"has something other than a batch row at line {number}")
            if stamp.version != FORMAT_VERSION:
                raise self._refusal(f"has rows of format {stamp.version}, and this version writes {FORMAT_VERSION}")
            if stamp.input_digest != self._backlog.digest:
                raise self._refusal("was written for another input or shard")
            if not self._backlog.remove(stamp.index):
                raise self._refusal(f"repeats a row at line {number}")
            self._earlier_configs.add(stamp.config_digest)
            self._tally.add(stamp)

    def _refusal(self, fault: str) -> BatchError:
        return BatchError(f"{self._output_url} {fault}. It was left as it is: choose another output, or remove it")
