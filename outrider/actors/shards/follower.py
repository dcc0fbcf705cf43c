"""The program of a follower. It repeats the leader's passes on its own part of the model."""

import contextlib
import os
import queue
import signal
import sys
import threading
from multiprocessing.connection import Connection

from outrider.actors.loading import prepare_shard
from outrider.actors.shards import orders
from outrider.errors import Failure


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the leader to deal with
    leader = Connection(int(sys.argv[1]))
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(leader, inbox), daemon=True).start()
    try:
        _follow(leader, inbox)
    except Exception as error:
        with contextlib.suppress(OSError):
            leader.send_bytes(orders.encode(Failure.of(error)))
        os._exit(1)


def _listen(leader: Connection, inbox: queue.SimpleQueue[bytes]) -> None:
    """The system closes the connection however the leader ends, and this process ends too, even while it loads."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            inbox.put(leader.recv_bytes())
    os._exit(0)


def _follow(leader: Connection, inbox: queue.SimpleQueue[bytes]) -> None:
    # These take seconds, in which the leader must already be watched.
    from outrider.models.collectives import ShardGroup
    from outrider.models.loading import read_config

    load = orders.decode(inbox.get())
    assert isinstance(load, orders.Load)
    library, load_shard = prepare_shard(load.model, read_config(load.model))
    leader.send_bytes(orders.encode(None))
    runner = load_shard(ShardGroup(library, load.store_path, load.rank, load.model.num_shards))
    while True:
        match orders.decode(inbox.get()):
            case orders.Move(moves):
                runner.move(moves)
            case orders.Pass(spans):
                runner.forward(spans)


if __name__ == "__main__":
    main()
