"""A Hugging Face Hub on loopback, with the routes that `huggingface_hub` uses to read data sets."""

import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

TOKEN = "hf_mock_token"
_PAGE_SIZE = 20
_LFS_SUFFIXES = (".mp4", ".tar", ".parquet")
_ROUTE = re.compile(
    r"(?:/api)?/datasets/(?P<name>[^/]+/[^/]+)/(?P<action>revision|tree|resolve|auth-check)"
    r"(?:/(?P<revision>[^/]+)(?:/(?P<path>.+))?)?"
)


@dataclass
class Repository:
    access: str = "public"  # or private, or gated
    commits: dict[str, dict[str, bytes]] = field(default_factory=dict)
    references: dict[str, str] = field(default_factory=dict)


def _describe_file(path, content):
    entry = {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
    if path.endswith(_LFS_SUFFIXES):
        entry["lfs"] = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
    return entry


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def _send_response(self, status, content=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def _send_error(self, status, code):
        self._send_response(status, headers={"X-Error-Code": code})

    def _send_tree(self, contents, url):
        cursor = int(parse_qs(url.query).get("cursor", ["0"])[0])
        page = [_describe_file(*item) for item in sorted(contents.items())[cursor : cursor + _PAGE_SIZE]]
        link = f'<{self.server.endpoint}{url.path}?cursor={cursor + _PAGE_SIZE}>; rel="next"'
        self._send_response(
            200, json.dumps(page).encode(), {"Link": link} if cursor + len(page) < len(contents) else {}
        )

    def _send_file(self, commit, path, content):
        """Send a file, or for an LFS file a redirect to its content."""
        entry = _describe_file(path, content)
        headers = {"X-Repo-Commit": commit, "ETag": f'"{entry["oid"]}"'}
        if "lfs" in entry and "cdn" not in self.path.partition("?")[2]:
            headers |= {"X-Linked-Etag": f'"{entry["lfs"]["oid"]}"', "X-Linked-Size": len(content)}
            return self._send_response(302, headers=headers | {"Location": f"{self.path}?cdn={quote(commit)}"})
        if self.command == "GET":
            if path in self.server.broken_paths:
                return self._send_response(404)
            self.server.downloads.append(path)
        return self._send_response(200, content, headers)

    def do_GET(self):
        url = urlsplit(self.path)
        if not (route := _ROUTE.fullmatch(url.path)):
            return self._send_response(404)
        self.server.actions.append(route["action"])
        repository = self.server.repositories.get(route["name"])
        has_token = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if not repository or (repository.access == "private" and not has_token):
            return self._send_error(404 if has_token else 401, "RepoNotFound")
        if repository.access == "gated" and not has_token and route["action"] in ("resolve", "auth-check"):
            return self._send_error(401, "GatedRepo")
        revision = unquote(route["revision"] or "main")
        commit = repository.references.get(revision, revision)
        if commit not in repository.commits:
            return self._send_error(404, "RevisionNotFound")
        contents = repository.commits[commit]
        if route["action"] == "tree":
            return self._send_tree(contents, url)
        if route["action"] != "resolve":
            info = {"id": route["name"], "sha": commit, "gated": repository.access == "gated" and "manual"}
            return self._send_response(200, json.dumps(info).encode())
        path = unquote(route["path"])
        if path not in contents:
            return self._send_error(404, "EntryNotFound")
        return self._send_file(commit, path, contents[path])

    do_HEAD = do_GET


class MockHub(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.broken_paths = set()  # whose download fails
        self.actions = []  # of every request
        self.downloads = []  # the path of every file that was sent
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def commit_files(self, name, contents, reference="main", access="public"):
        """Make `contents`, by path, the files of a new commit."""
        repository = self.repositories.setdefault(name, Repository(access))
        commit = hashlib.sha1(f"{name} {len(repository.commits)}".encode()).hexdigest()
        repository.commits[commit] = dict(contents)
        repository.references[reference] = commit

    def pop_downloads(self):
        downloads, self.downloads = self.downloads, []
        return sorted(downloads)
