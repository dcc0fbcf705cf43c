"""The program of a follower. It repeats the leader's passes on its own part of the model."""

import contextlib
import os
import queue
import signal
import sys
import threading
from multiprocessing.connection import Connection

from outrider.errors import Failure
from outrider.executor import commands
from outrider.executor.loader import prepare_rank


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the leader to deal with
    leader = Connection(int(sys.argv[1]))
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(leader, inbox), daemon=True).start()
    try:
        _follow(leader, inbox)
    except Exception as error:
        with contextlib.suppress(OSError):
            leader.send_bytes(commands.encode(Failure.of(error)))
        os._exit(1)


def _listen(leader: Connection, inbox: queue.SimpleQueue[bytes]) -> None:
    """The system closes the connection however the leader ends, and this process ends too, even while it loads."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            inbox.put(leader.recv_bytes())
    os._exit(0)


def _follow(leader: Connection, inbox: queue.SimpleQueue[bytes]) -> None:
    # These take seconds, in which the leader must already be watched.
    from outrider.models.collectives import TPGroup
    from outrider.models.loading import read_config

    load = commands.decode(inbox.get())
    assert isinstance(load, commands.Load)
    library, load_rank = prepare_rank(load.model, read_config(load.model))
    leader.send_bytes(commands.encode(None))
    runner = load_rank(TPGroup(library, load.store_path, load.rank, load.model.tp_size))
    while True:
        match commands.decode(inbox.get()):
            case commands.Move(moves):
                runner.move(moves)
            case commands.Pass(seqs):
                runner.forward(seqs)


if __name__ == "__main__":
    main()
