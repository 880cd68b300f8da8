"""A stand-in for the Hugging Face Hub's API, and a plain web server, on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


class Hub(ThreadingHTTPServer):
    """Tests set its attributes to say what it holds and how it behaves, and read others to see what it served."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"

        self.commits = {}  # each commit's files
        self.heads = {}  # each repository's latest commit
        self.tokens = {}  # the token of each gated repository
        self.web = {}  # the web server's files, by path
        self.headers = {}  # sent with each of the web server's files
        self.redirects = {}

        self.failures = 0  # this many downloads get a 503
        self.limits = lambda path, headers: None  # may return the headers of a 429 for a request
        self.tags = True  # files have an ETag
        self.ranges = True  # a Range header is honoured
        self.deep_listings = True  # a folder can be listed with its subfolders

        self.downloads = []  # the names of the files that were sent whole
        self.bytes_in_ranges = 0
        self.requests_for_ranges = 0
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def push(self, repo, files):
        commit = self.heads[repo] = hashlib.sha1(repr((repo, files)).encode()).hexdigest()
        self.commits[commit] = files
        return commit


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def send_file(self, name, data, **headers):
        hub = self.server
        if hub.ranges and (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            part = data[int(asked[1]) : int(asked[2]) + 1]
            hub.bytes_in_ranges += len(part)
            hub.requests_for_ranges += 1
            return self.send(206, part, Content_Range=f"bytes {asked[1]}-{asked[2]}/{len(data)}")
        if self.command == "GET" and name != "README.md":
            if hub.failures:
                hub.failures -= 1
                return self.send(503)
            hub.downloads.append(name)
        if hub.tags:
            headers.setdefault("ETag", f'"{blob(data)}"')
        return self.send(200, data, **headers)

    def do_GET(self):
        hub = self.server
        path = unquote(urlsplit(self.path).path)
        if (limit := hub.limits(path, self.headers)) is not None:
            return self.send(429, **limit)
        if path in hub.redirects:
            return self.send(302, Location=hub.redirects[path])
        if data := hub.web.get(self.path) or hub.web.get(path):
            return self.send_file(path, data, **hub.headers)
        return self.answer_as_the_hub(path)

    def answer_as_the_hub(self, path):
        hub = self.server
        found = re.fullmatch(r"(?:/api)?(?:/datasets|/models)?/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?", path)
        if not found or found[1] not in hub.heads:
            return self.send(404, X_Error_Code="RepoNotFound")
        repo, action, revision, name = found.groups()
        if repo in hub.tokens and self.headers.get("Authorization") != f"Bearer {hub.tokens[repo]}":
            return self.send(401, X_Error_Code="GatedRepo")
        commit = hub.heads[repo] if revision in (None, "main") else revision
        if (files := hub.commits.get(commit)) is None:
            return self.send(404, X_Error_Code="RevisionNotFound")
        if action in (None, "revision"):
            return self.send(200, {"id": repo, "sha": commit, "siblings": [{"rfilename": file} for file in files]})
        if action == "resolve" and name in files:
            return self.send_file(name, files[name], X_Repo_Commit=commit)
        entries = tree(files)
        if action == "paths-info":
            paths = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            return self.send(200, [entry for entry in entries if entry["path"] in paths])
        below = [entry for entry in entries if entry["path"].startswith(f"{name}/" if name else "")]
        deep = "recursive=true" in self.path.lower()
        if action == "tree" and below and (hub.deep_listings or not deep):
            return self.send(200, [entry for entry in below if deep or entry["path"].rpartition("/")[0] == name])
        return self.send(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)

    do_HEAD = do_POST = do_GET


def blob(data):
    """A file's id."""
    return hashlib.sha1(data).hexdigest()


def tree(files):
    """The Hub's listing of these files, and of the folders that they are in."""
    folders = {name.rpartition("/")[0] for name in files} - {""}
    entries = [{"type": "directory", "path": name, "oid": "0" * 40} for name in sorted(folders)]
    entries += [{"type": "file", "path": name, "size": len(data), "oid": blob(data)} for name, data in files.items()]
    return entries
