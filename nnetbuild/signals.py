"""Being asked to stop."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

STOPPED = 75  # The exit code of a process that was told to stop, and can be run again.


@contextmanager
def on_signals(numbers: Sequence[int], handle: Callable[[int], object]) -> Iterator[None]:
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
                    continue  # Under nohup.
                previous = signal.signal(number, lambda received, _: handle(received))
                stack.callback(signal.signal, number, previous)
        yield
