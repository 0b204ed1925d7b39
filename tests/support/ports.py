"""Ports for the servers and jobs that the tests start."""

import random
import socket
from contextlib import suppress
from itertools import count

# From 32,768 on, the system may give a port to another socket before its server has started.
_PORTS = range(12_000, 32_768)
_turns = count(random.SystemRandom().randrange(len(_PORTS)))  # each process starts elsewhere


def free_port():
    """Returns a port that is not in use, and that this process has not returned lately.

    Clients remember redirects and pauses by address, so a port's next server would inherit them.
    """
    while True:
        port = _PORTS[next(_turns) % len(_PORTS)]
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
