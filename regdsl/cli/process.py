"""Process-wide setup of the `regdsl` command: a standard output that reports failure, and a prompt Ctrl-C."""

import io
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Buffer
from typing import NoReturn

from regdsl.common.errors import Error

INTERRUPT_EXIT_CODE = 130
# How long Python may take to unwind after Ctrl-C, before the process is ended.
_UNWIND_TIMEOUT_SECONDS = 1.0


class _StandardOutput(io.FileIO):
    """Raises `Error` for the first failed write, and discards later ones, so that the flush at exit is silent."""

    _has_failed = False

    def write(self, data: Buffer, /) -> int:
        if self._has_failed:
            return memoryview(data).nbytes
        try:
            return os.write(self.fileno(), data)
        except OSError as error:
            self._has_failed = True
            raise Error(f"cannot write to standard output: {error.strerror}") from None


def replace_standard_output() -> None:
    """Buffer standard output even under PYTHONUNBUFFERED, because only a buffered writer retries a short write."""
    if sys.stdout is None:  # it was closed, so every write must fail
        raw = _StandardOutput(os.open(os.devnull, os.O_RDONLY), "w")
    else:
        raw = _StandardOutput(sys.stdout.fileno(), "w", closefd=False)
    encoding = sys.stdout.encoding if sys.stdout else None
    # A summary has symbols that not every encoding has.
    sys.stdout = io.TextIOWrapper(io.BufferedWriter(raw), encoding, "backslashreplace", line_buffering=raw.isatty())


def install_interrupt_handler() -> threading.Event:
    """Make Ctrl-C end the process promptly, and return an event that it sets.

    Python handles a signal only once compiled code returns. If that takes too long, a thread ends the process.
    """
    interrupted = threading.Event()
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    signal.set_wakeup_fd(sender.detach())

    def raise_interrupt(*_: object) -> NoReturn:
        interrupted.set()
        logging.disable()  # Dask logs each canceled task as an error
        raise KeyboardInterrupt

    def exit_after_timeout() -> None:
        while receiver.recv(1)[0] != signal.SIGINT:
            continue
        time.sleep(_UNWIND_TIMEOUT_SECONDS)
        os._exit(INTERRUPT_EXIT_CODE)

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job ignores Ctrl-C
        signal.signal(signal.SIGINT, raise_interrupt)
    threading.Thread(target=exit_after_timeout, daemon=True).start()
    return interrupted
