"""A process that grades on its main thread, where time limits by signal work, and can be killed if they don't."""

import os
import pickle
import select
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from tracemill.errors import FatalError, TracemillError
from tracemill.model.user_functions import Candidate

_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import main; main()"


class Helper:
    def __init__(self, title: str, make: Callable[[], Callable[[Candidate], Any]], seconds: float) -> None:
        """`make` is pickled, and called there for the function. The process starts with the first candidate."""
        self._title, self._make, self._seconds = title, make, seconds
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def __call__(self, candidate: Candidate) -> Any:
        """Raises TimeoutError if it takes too long."""
        with self._lock:
            if self._process is None:
                command = [sys.executable, "-c", _START, *sys.path]
                self._process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0
                )
                self._end = weakref.finalize(self, _end, self._process)
                self._ask(self._make, None)
            return self._ask(candidate, self._seconds)

    def _ask(self, question: object, seconds: float | None) -> Any:
        assert self._process and self._process.stdin and self._process.stdout
        try:
            pickle.dump(question, self._process.stdin)
            self._process.stdin.flush()
            if not select.select([self._process.stdout], [], [], seconds)[0]:
                raise TimeoutError
            if isinstance(answer := pickle.load(self._process.stdout), TracemillError):
                raise answer
            return answer
        except BaseException as error:
            self._process = None
            self._end()
            if isinstance(error, EOFError | BrokenPipeError):
                raise FatalError(f"{self._title} ended its process. Mend it; every generation is kept.") from None
            raise


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)  # with any program that a grader has started
    process.communicate()


def main() -> None:
    questions, answers, function = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"), None
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # what a grader reads or prints must not touch our pipes
    os.dup2(2, 1)
    while questions.peek(1):
        question, answer = pickle.load(questions), None
        try:
            if function is None:
                function = question()
            else:
                answer = function(question)
        except TracemillError as error:
            answer = error
        pickle.dump(answer, answers)
        answers.flush()
