"""SIGTERM and Ctrl-C."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from cpo.errors import Stopped

SIGNALS = (signal.SIGINT, signal.SIGTERM)


def stop_on_signals() -> None:
    def stop(number: int, _: object) -> None:
        raise Stopped(number)

    for number in SIGNALS:
        signal.signal(number, stop)


@contextmanager
def held() -> Iterator[list[int]]:
    """Note signals in a list instead of stopping, so that a loop can save first."""
    received: list[int] = []
    numbers = SIGNALS if threading.current_thread() is threading.main_thread() else ()  # No other thread gets any.
    before = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
