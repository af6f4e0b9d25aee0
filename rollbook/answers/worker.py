"""The program behind `pool`: a server that forks a worker for each connection."""

import contextlib
import functools
import gc
import json
import os
import signal
import socket
import sys

from rollbook.answers.evaluator import evaluate

GRACE_SECONDS = 0.25  # of CPU time, after which a worker counts as stalled; an ordinary answer needs a few milliseconds


def serve_requests(connection: socket.socket) -> None:
    """Answer one line of JSON with another, until the connection closes or a request has been slow."""
    stalled = False

    def step_aside(timeout: float, *_: object) -> None:
        nonlocal stalled
        stalled = True
        connection.sendall(b"stalled\n")
        signal.setitimer(signal.ITIMER_REAL, timeout)  # SIGALRM has no handler, so the kernel ends this process
        os.nice(19)

    for line in connection.makefile("rb"):
        expression, timeout = json.loads(line)
        signal.signal(signal.SIGPROF, functools.partial(step_aside, timeout))
        signal.setitimer(signal.ITIMER_PROF, min(GRACE_SECONDS, timeout))
        values = evaluate(expression)
        signal.setitimer(signal.ITIMER_PROF, 0)
        connection.sendall(json.dumps(values).encode() + b"\n")
        if stalled:  # a process cannot raise its priority again
            return


def main() -> None:
    """Fork a worker for each socket that arrives on standard input, until that closes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the workers
    sys.set_int_max_str_digits(0)
    evaluate("x")  # fills the caches that the workers inherit
    gc.freeze()  # so that garbage collection in a worker does not copy the shared pages
    control = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                control.close()
                with contextlib.suppress(ConnectionError):
                    serve_requests(connection)
                os._exit(0)


if __name__ == "__main__":
    main()
