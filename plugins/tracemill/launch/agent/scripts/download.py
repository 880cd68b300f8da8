"""Runs in SGLang's environment, which has the Hub's client: fetch the files named on stdin, print their folder."""

import json
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any


def mark_parts(mark: str) -> None:
    """The client gives each part a random name, and a kill strands it. A file beside the part says that it is ours.

    That file is touched for as long as this process lives.
    """
    marks: list[Path] = []

    def on_audit(event: str, details: "tuple[Any, ...]") -> None:
        if event == "open" and re.search(r"\.[0-9a-f]{8}\.incomplete$", str(details[0])):
            path = Path(f"{details[0]}.{mark}")
            path.touch()
            marks.append(path)

    def keep_touching() -> None:
        while True:
            time.sleep(5)
            for path in marks:
                with suppress(OSError):
                    path.touch()

    sys.addaudithook(on_audit)
    threading.Thread(target=keep_touching, daemon=True).start()


def main() -> None:
    from huggingface_hub import hf_hub_download

    repo, commit, names, token, mark = json.load(sys.stdin)
    mark_parts(mark)
    with ThreadPoolExecutor(8) as pool:
        paths = list(pool.map(lambda name: hf_hub_download(repo, name, revision=commit, token=token), names))
    print(Path(paths[0]).parent)


if __name__ == "__main__":
    main()
