"""A model hub on loopback, with the routes that huggingface_hub's client uses."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_api

API = re.compile(r"/api/models/(?P<repository>[^/]+/[^/]+)(/(?P<kind>revision|tree)/(?P<revision>[^/]+))?/?")
FILE = re.compile(r"/(?P<repository>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<name>.+)")


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.refs, self.commits = {}, {}
        self.token = None  # with one, every repository is gated
        self.down = False
        self.downloads = []  # the files that were sent whole

    def publish(self, repository, folder, ref="main", **more):
        files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        commit = hashlib.sha1(f"{repository} {len(self.commits)}".encode()).hexdigest()
        self.commits[commit] = files | more
        self.refs.setdefault(repository, {}).update({ref: commit, commit: commit})
        return commit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        found = API.fullmatch(path) or FILE.fullmatch(path)
        if hub.down:
            return self.reply(503)
        if not found or found["repository"] not in hub.refs:
            return self.refuse(401, "RepoNotFound", "Invalid username or password.")
        if not (commit := hub.refs[found["repository"]].get(unquote(found["revision"] or "main"))):
            return self.refuse(404, "RevisionNotFound", "Invalid rev id")
        files = hub.commits[commit]
        if found.re is FILE:
            return self.send_file(commit, files, unquote(found["name"]))
        listed = [{"type": "file", "path": name, "size": len(data), "oid": etag(data)} for name, data in files.items()]
        about = {"id": found["repository"], "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self.reply(200, json.dumps(listed if found["kind"] == "tree" else about).encode())

    do_HEAD = do_GET

    def send_file(self, commit, files, name):
        token = self.server.token
        if token and name != "LICENSE.txt" and self.headers["authorization"] != f"Bearer {token}":
            return self.refuse(401, "GatedRepo", "Access to this model is restricted.")
        if name not in files:
            return self.refuse(404, "EntryNotFound", "Entry not found")
        data, headers = files[name], {"x-repo-commit": commit, "etag": f'"{etag(files[name])}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["range"] or ""):
            return self.reply(206, data[int(span[1]) : int(span[2]) + 1], headers)
        if self.command == "GET":
            self.server.downloads.append(name)
        return self.reply(200, data, headers)

    def refuse(self, status, code, message):
        self.reply(status, headers={"x-error-code": code, "x-error-message": message})

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"content-length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def etag(data):
    return hashlib.sha1(data).hexdigest()


@contextlib.contextmanager
def mock_hub(cache):
    """Points this process's client at a new hub, with an empty cache and no token."""
    with MockHub() as hub, pytest.MonkeyPatch.context() as patch:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        settings = {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        for name, value in (settings | {"HF_HUB_CACHE": str(cache), "HF_TOKEN_PATH": str(cache / "token")}).items():
            patch.setattr(constants, name, value)
        patch.setattr(hf_api.api, "endpoint", hub.url)
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
            patch.delenv(name, raising=False)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
