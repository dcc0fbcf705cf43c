"""The program of each rank but the driver. It runs the driver's forward passes on its own shard of the model."""

import contextlib
import os
import queue
import threading
from multiprocessing.connection import Connection

from outrider.child_process import connect_to_parent
from outrider.devices import FAMILIES
from outrider.errors import Failure
from outrider.executor import commands


def main() -> None:
    driver = connect_to_parent()
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(driver, inbox), daemon=True).start()
    try:
        _serve(driver, inbox)
    except Exception as error:
        with contextlib.suppress(OSError):
            driver.send_bytes(commands.encode(Failure.of(error)))
        os._exit(1)


def _listen(driver: Connection, inbox: queue.SimpleQueue[bytes]) -> None:
    """Exits as soon as the driver does, even on `kill -9` and while the model loads."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            inbox.put(driver.recv_bytes())
    os._exit(0)


def _serve(driver: Connection, inbox: queue.SimpleQueue[bytes]) -> None:
    # These imports take seconds, so they come after `_listen` has started.
    from outrider.models.collectives import TPGroup
    from outrider.models.loading import read_config

    load = commands.decode(inbox.get())
    assert isinstance(load, commands.Load)
    library, load_rank = FAMILIES[load.model.device].prepare_rank(load.model, read_config(load.model))
    driver.send_bytes(commands.encode(None))
    runner = load_rank(TPGroup(library, load.store_path, load.rank, load.model.tp_size))
    while True:
        match commands.decode(inbox.get()):
            case commands.Move(moves):
                runner.move(moves)
            case commands.Forward(seqs):
                runner.forward(seqs)


if __name__ == "__main__":
    main()
