"""Runs in SGLang's environment, which has the Hub's client: fetch the files named on stdin, print their folder."""

import json
import sys


def main() -> None:
    from huggingface_hub import snapshot_download

    repo, commit, patterns, token = json.load(sys.stdin)
    print(snapshot_download(repo, revision=commit, allow_patterns=patterns, ignore_patterns=["*/*"], token=token))


if __name__ == "__main__":
    main()
