"""A stand-in for the hub on loopback, which the real client talks to. It takes uploads, and can fail and cut them."""

import base64
import hashlib
import json
import re
import threading
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote

from huggingface_hub import HfApi, constants, file_download
from huggingface_hub.utils import _http

from snugtune.storage import hub

LISTING = "the listing"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.revisions = defaultdict(dict)  # by repo and by revision: its commit, and its files
        self.faults = {}  # by file: an iterator of statuses, "cut" or "drop", one for each request
        self.gated, self.requests = set(), []
        self.pulls = defaultdict(list)  # by repo: each request's author
        self.private, self.tokens = set(), {}  # The tokens are those of the user "ann", each with its role.
        self.writable = {"ann", "team"}

    def push(self, repo, folder, tag="main"):
        files = {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())}
        return self.commit(repo, files, tag)

    def commit(self, repo, files, tag="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.revisions[repo] |= dict.fromkeys(("main", tag, commit), (commit, files))
        return commit

    def propose(self, repo, files, author):
        """Open a pull request that adds `files` to what main now holds."""
        files = self.revisions[repo]["main"][1] | files
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.pulls[repo].append(author)
        self.revisions[repo] |= dict.fromkeys((f"refs/pr/{len(self.pulls[repo])}", commit), (commit, files))


class _Handler(BaseHTTPRequestHandler):
    @property
    def role(self):
        return self.server.tokens.get(self.headers.get("Authorization", "").removeprefix("Bearer "))

    def may_write(self, repo):
        return self.role in ("write", "fineGrained") and repo.partition("/")[0] in self.server.writable

    def do_POST(self):
        lines = [json.loads(line) for line in self.rfile.read(int(self.headers["Content-Length"])).splitlines()]
        if self.path == "/api/validate-yaml":
            return self.json({})
        if self.path == "/api/repos/create":
            repo, action = f"{lines[0]['organization']}/{lines[0]['name']}", "create"
        else:
            repo, action = re.fullmatch(r"/api/models/(\w+/\w+)/(preupload|commit)/main", self.path).groups()
        self.server.requests.append(action)
        if status := next(self.server.faults.get(action, iter(())), None) or (not self.may_write(repo) and 403):
            return self.answer(status)
        url = f"{constants.ENDPOINT}/{repo}"
        if action == "create":
            if repo in self.server.revisions:
                return self.json({"url": url}, 409)
            self.server.commit(repo, {".gitattributes": b""})
            if lines[0].get("private") or lines[0].get("visibility") == "private":
                self.server.private.add(repo)
            return self.json({"url": url})
        if action == "preupload":
            modes = [
                {"path": file["path"], "uploadMode": "regular", "shouldIgnore": False} for file in lines[0]["files"]
            ]
            return self.json({"files": modes})
        parent, files = self.server.revisions[repo]["main"]
        if lines[0]["value"].get("parentCommit") not in (None, parent):
            return self.answer(412)
        files = files | {line["value"]["path"]: line["value"].get("content") for line in lines[1:]}
        kept = {name: base64.b64decode(b) if isinstance(b, str) else b for name, b in files.items() if b is not None}
        commit = self.server.commit(repo, kept)
        return self.json({"commitUrl": f"{url}/commit/{commit}", "commitOid": commit})

    def do_GET(self):
        if self.path == "/api/whoami-v2":
            account = {"name": "ann", "orgs": [{"name": "team"}], "auth": {"accessToken": {"role": self.role}}}
            return self.json(account) if self.role else self.answer(401)
        if asked := re.fullmatch(r"/api/models/(\w+/\w+)/auth-check/write", self.path):
            return self.answer(200 if self.may_write(asked[1]) else 403)
        if re.fullmatch(r"/api/models/\w+/\w+", self.path):
            self.path += "/revision/main"
        if asked := re.fullmatch(r"/api/models/(\w+/\w+)/discussions.*", self.path):
            same = {"title": "", "status": "open", "isPullRequest": True, "createdAt": "2024-01-01T00:00:00.000Z"}
            same["repo"] = {"name": asked[1], "type": "model"}
            pulls = [same | {"num": n, "author": {"name": by}} for n, by in enumerate(self.server.pulls[asked[1]], 1)]
            return self.answer(200, body=json.dumps({"discussions": pulls, "count": len(pulls), "start": 0}).encode())
        found = re.fullmatch(r"(?:/api/models)?/(\w+/\w+)/(?:resolve|revision)/([\w%]+)/?([^?]*).*", self.path)
        if not found:
            return self.answer(404)
        repo, revision, name = map(unquote, found.groups())
        self.server.requests.append(name or LISTING)
        fault = next(self.server.faults.get(name or LISTING, iter(())), None)
        if fault == "drop":
            return None
        if isinstance(fault, int):
            return self.answer(fault)
        for code, status, applies in (
            ("GatedRepo", 403, repo in self.server.gated),
            ("RepoNotFound", 404, repo not in self.server.revisions),
            ("RevisionNotFound", 404, revision not in self.server.revisions.get(repo, ())),
        ):
            if applies:
                return self.answer(status, {"X-Error-Code": code})
        commit, files = self.server.revisions[repo][revision]
        if not name:
            siblings = [{"rfilename": file, "blobId": hashlib.sha1(files[file]).hexdigest()} for file in files]
            info = {"id": repo, "sha": commit, "siblings": siblings, "private": repo in self.server.private}
            return self.answer(200, body=json.dumps(info).encode())
        if name not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(files[name]).hexdigest()}"'}
        return self.answer(200, headers, files[name], cut=fault == "cut")

    do_HEAD = do_GET

    def json(self, value, status=200):
        return self.answer(status, body=json.dumps(value).encode())

    def answer(self, status, headers=None, body=b"", cut=False):
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if cut else body)

    def log_message(self, *_):
        pass


@contextmanager
def serving(monkeypatch, cache):
    """Point the hub's client at a new mock and an empty cache, with no token and no waiting between retries."""
    with Hub() as server:
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache / "hub"),
            "HF_ASSETS_CACHE": str(cache / "assets"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", cache / "assets", raising=False)
        for name in ("model_info", "get_repo_discussions"):
            monkeypatch.setattr(hub, name, getattr(HfApi(endpoint=address), name))
        for module in (hub, file_download, _http):
            monkeypatch.setattr(module, "time", SimpleNamespace(**vars(module.time) | {"sleep": lambda _: None}))
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
