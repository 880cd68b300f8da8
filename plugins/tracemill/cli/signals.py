"""Have a signal end the command as Ctrl-C does."""

import os
import signal
import threading

from tracemill.storage.shutdown import give_up_on_storage_after

_NUDGE = signal.SIGURG  # which means nothing else here, and by default is ignored


def interrupt_on_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup's choice stands
            signal.signal(number, _interrupt)
    arrivals, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    signal.signal(_NUDGE, lambda *_: None)
    threading.Thread(target=_wake_the_main_thread, args=[arrivals], daemon=True).start()


def _interrupt(*_: object) -> None:
    give_up_on_storage_after(2.5)
    raise KeyboardInterrupt


def _wake_the_main_thread(arrivals: int) -> None:
    """The kernel may give a signal to any thread. Python acts on it only in the main one, which may be asleep."""
    main = threading.main_thread().ident
    assert main
    while arrived := os.read(arrivals, 1):
        if arrived[0] != _NUDGE:
            signal.pthread_kill(main, _NUDGE)
