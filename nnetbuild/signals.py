"""Handling the signals with which a user or a scheduler asks a process to stop."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

STOPPED = 75  # The exit code of a process that was told to stop, and can be run again.


@contextmanager
def on_signals(numbers: Sequence[int], handle: Callable[[int], object]) -> Iterator[None]:
    """Within the block, call `handle` with the number of any signal in `numbers` that arrives.

    Python lets only the main thread set handlers, so in any other this does nothing.
    """
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
                    continue  # Under nohup, a closed terminal must not stop the process.
                previous = signal.signal(number, lambda received, _: handle(received))
                stack.callback(signal.signal, number, previous)
        yield
