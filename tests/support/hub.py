"""A stand-in for the Hugging Face Hub on loopback, which serves folders as models and takes uploads."""

import base64
import contextlib
import hashlib
import json
import os
import re
import secrets
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub as hf

from lowmem_ui.models import hub

COMMIT = "c" * 40
HANG_UP = "hang up"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models, self.gated = {}, set()
        self.sent = []  # (file, first byte, number of bytes) of each download.
        self.token, self.repos, self.blobs = "hf_secret0token", {}, {}  # Each repo: whether private, and its files.
        self.commit = secrets.token_hex(20)  # What is known of a commit is kept, so no two Hubs may share one.
        self.listed_commit = None  # A listing that is out of date names another commit than the files come from.
        self.refusals = {}  # By method and file: the statuses of the next answers.
        self.fails_after = None  # Weights are cut off at this byte, and then not served at all.
        # Given a request's method and path, it may return a status, a body and headers to answer with, or HANG_UP.
        self.interfere = lambda method, path: None
        self.cuts_at, self.ignores_ranges = None, False  # The next answer that reaches this byte ends there.

    @contextlib.contextmanager
    def serving(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        with self:
            yield self
            self.shutdown()

    @contextlib.contextmanager
    def holding(self, is_held):
        """Keep each request waiting for which `is_held(method, path)`, until the block ends or it is released."""
        held = _Held()
        self.interfere = lambda method, path: held.wait() if is_held(method, path) else None
        try:
            yield held
        finally:
            held.release()


@contextlib.contextmanager
def in_this_process(monkeypatch, tmp_path):
    """Serve a Hub that this process and its jobs talk to, with an empty cache and home."""
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")})
    with Hub().serving() as server:
        monkeypatch.setattr(hf.constants, "ENDPOINT", server.url)
        monkeypatch.setattr(hf.hf_api.api, "endpoint", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(hf.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(hf.constants, "HF_HUB_CACHE", str(tmp_path / "hf"))
        monkeypatch.setattr(hf.constants, "HF_HUB_DISABLE_XET", True)  # The stand-in serves plain HTTP.
        os.environ["LOWMEM_HOME"] = str(tmp_path / "home")
        os.environ |= {"HF_ENDPOINT": server.url, "HF_HUB_CACHE": str(tmp_path / "hf"), "HF_HUB_DISABLE_XET": "1"}
        hub.remote_header.cache_clear()
        hf.close_session()
        yield server
        hf.close_session()


class _Held:
    def __init__(self):
        self._has_arrived, self._may_go = threading.Event(), threading.Event()
        self.release = self._may_go.set

    def wait(self):
        self._has_arrived.set()
        self._may_go.wait()

    def wait_for_request(self, page=None):
        """A browser's page must be kept going meanwhile, since its requests pass through the test."""
        deadline = time.monotonic() + 300
        while not self._has_arrived.wait(0.05):
            assert time.monotonic() < deadline
            if page:
                page.wait_for_timeout(50)


class _Handler(BaseHTTPRequestHandler):
    def _is_interfered_with(self):
        if (answer := self.server.interfere(self.command, self.path)) not in (None, HANG_UP):
            self._answer(*answer)
        return answer is not None

    def do_GET(self):
        if self._is_interfered_with():
            return None
        route = re.fullmatch(r"(/api/\w+)?(?:/datasets)?/([^/]+/[^/?]+)(?:/(\w+)/[^/?]+/?([^?]*))?(\?.*)?", self.path)
        is_api, name, verb, file, _ = route.groups() if route else [None] * 5
        if name in self.server.repos:
            repo = self.server.repos[name]
            return self._json(
                {"id": name, "private": repo["private"], "siblings": [{"rfilename": f} for f in repo["files"]]}
            )
        if name not in self.server.models:
            return self._answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        folder = self.server.models[name]
        sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in sorted(folder.rglob("*.*"))}
        if verb == "tree":
            entries = [{"type": "file", "path": path, "size": size, "oid": COMMIT} for path, size in sizes.items()]
            return self._answer(200, json.dumps(entries).encode())
        if is_api:
            siblings = [{"rfilename": path, "size": size} for path, size in sizes.items()]
            for each in (each for each in siblings if each["rfilename"].endswith(".safetensors")):
                checksum = hashlib.sha256((folder / each["rfilename"]).read_bytes()).hexdigest()
                each["lfs"] = {"sha256": checksum, "size": each["size"], "pointerSize": 1}
            commit = self.server.listed_commit or self.server.commit
            return self._json({"id": name, "sha": commit, "siblings": siblings})
        if refusals := self.server.refusals.get((self.command, file)):
            return self._answer(refusals.pop(), b"")
        if name in self.server.gated and self.headers.get("Authorization") != f"Bearer {self.server.token}":
            return self._answer(401, b"", {"X-Error-Code": "GatedRepo"})
        return self._send_file(self.server.models[name] / file)

    do_HEAD = do_GET

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self._is_interfered_with():
            return None
        if self.path == "/api/validate-yaml":
            return self._json({})
        if self.headers.get("Authorization") != f"Bearer {self.server.token}":
            return self._json({"error": f"Invalid: {self.headers.get('Authorization')}"}, 401)
        if "/commit/" in self.path:
            return self._commit("/".join(self.path.split("/")[3:5]), map(json.loads, body.splitlines()))
        request = json.loads(body)
        if self.path == "/api/repos/create":
            name = f"{request.get('organization') or 'me'}/{request['name']}"
            is_private = request.get("private") or request.get("visibility") == "private"
            self.server.repos.setdefault(name, {"private": is_private, "files": {}})
            return self._json({"url": f"{self.server.url}/{name}"})
        if "/preupload/" in self.path:
            modes = {file["path"]: "lfs" if file["size"] > 20_000 else "regular" for file in request["files"]}
            return self._json({"files": [{"path": p, "uploadMode": modes[p], "shouldIgnore": False} for p in modes]})
        uploads = [
            {**blob, "actions": {"upload": {"href": f"{self.server.url}/{blob['oid']}"}}} for blob in request["objects"]
        ]
        return self._json({"objects": uploads})

    def do_PUT(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if not self._is_interfered_with():
            self.server.blobs[self.path[1:]] = body
            self._json({})

    def _commit(self, name, lines):
        for line in lines:
            file = line["value"]
            if line["key"] == "deletedFile":
                del self.server.repos[name]["files"][file["path"]]
            elif line["key"] != "header":
                content = self.server.blobs[file["oid"]] if "oid" in file else base64.b64decode(file["content"])
                self.server.repos[name]["files"][file["path"]] = content
        self._json({"commitUrl": f"{self.server.url}/{name}/commit/{COMMIT}", "commitOid": COMMIT})

    def _json(self, content, code=200):
        self._answer(code, json.dumps(content).encode(), {"Content-Type": "application/json"})

    def _send_file(self, path):
        if not path.exists():
            return self._answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": self.server.commit})
        content = path.read_bytes()
        asked = re.search(r"/resolve/([0-9a-f]{40})/", self.path)
        is_listed = asked and asked[1] == self.server.listed_commit
        commit = self.server.listed_commit if is_listed else self.server.commit
        headers = {"ETag": f'"{hashlib.sha256(content).hexdigest()}"', "X-Repo-Commit": commit}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        wanted = None if self.server.ignores_ranges else wanted
        first, stop = (int(wanted[1]), int(wanted[2] or len(content)) + 1) if wanted else (0, len(content))
        body, limit = content[first:stop], self.server.fails_after
        if wanted:
            headers["Content-Range"] = f"bytes {first}-{first + len(body) - 1}/{len(content)}"
        is_cut = limit and self.command == "GET" and stop >= len(content) > limit
        if is_cut and first:
            return self._answer(400, b"")
        if self.command == "GET" and first < (self.server.cuts_at or 0) < first + len(body):
            is_cut, limit, self.server.cuts_at = True, self.server.cuts_at - first, None
        if self.command == "GET":
            self.server.sent.append((path.name, first, limit if is_cut else len(body)))
        return self._answer(206 if wanted else 200, body, headers, limit if is_cut else None)

    def _answer(self, code, body, headers=None, limit=None):
        self.send_response(code)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            with contextlib.suppress(ConnectionError):  # A client may have read all that it wants.
                self.wfile.write(body[:limit])

    def log_message(self, *_):
        pass
