"""Signals, in a process of their own."""

import subprocess
import sys

# The pause lets the main thread fall asleep. If it were still awake, it would see the signal by itself.
TO_ANOTHER_THREAD = """
import signal, threading
from tracemill.cli.signals import interrupt_on_signals

interrupt_on_signals()
try:
    threading.Timer(0.5, lambda: signal.pthread_kill(threading.get_ident(), signal.SIGTERM)).start()
    threading.Event().wait()
except KeyboardInterrupt:
    print("interrupted")
"""


def test_a_signal_that_another_thread_receives_wakes_the_main_one():
    assert subprocess.check_output([sys.executable, "-c", TO_ANOTHER_THREAD], text=True, timeout=120) == "interrupted\n"
