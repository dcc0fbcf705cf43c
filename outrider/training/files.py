"""Writing files so that an interrupted run leaves none half written."""

import contextlib
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Yields another path to write to, which becomes `path` if the block ends without an error."""
    partial = path.with_suffix(".partial")
    yield partial
    partial.replace(path)
