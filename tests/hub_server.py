"""A Hub on loopback, with the part of the HTTP protocol that huggingface_hub uses for a push and a pull.

Written against the client's hf_api.py, _commit_api.py, lfs.py and file_download.py. It has Git LFS, with
single and multipart uploads, and no Xet.
"""

import base64
import fnmatch
import hashlib
import json
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

WRITE_TOKEN, READ_TOKEN, STRANGER_TOKEN = "hf_owner_write", "hf_owner_read", "hf_stranger"
PART_BYTES = 2**18


@dataclass
class Reply:
    status: int = 200
    body: bytes | dict | list = b""
    headers: dict = field(default_factory=dict)
    cut_at: int | None = None  # close the connection after this many bytes of the body


class Refusal(Exception):
    def __init__(self, status, message, code=None, headers=None):
        headers = {"X-Error-Message": message, **({"X-Error-Code": code} if code else {}), **(headers or {})}
        self.reply = Reply(status, {"error": message}, headers)


@dataclass
class Fault:
    pattern: str  # searched for in "METHOD /path"
    times: int
    act: Callable  # given a function that makes the honest reply


class Repo:
    def __init__(self, private=False):
        self.private, self.gated = private, False
        self.commits, self.refs = {}, {}
        self.commit({".gitattributes": b"*.safetensors filter=lfs diff=lfs merge=lfs -text\n"})

    def files(self, revision="main"):
        return self.commits[self.resolve(revision)]

    def resolve(self, revision):
        commit = self.refs.get(revision, revision)
        if commit not in self.commits:
            raise Refusal(404, f"Invalid rev id: {revision}", "RevisionNotFound")
        return commit

    def commit(self, changes, branch="main"):
        """A value of None deletes the file."""
        files = self.commits.get(self.refs.get(branch), {}) | changes
        commit = hashlib.sha1(f"{id(self)} {len(self.commits)}".encode()).hexdigest()
        self.commits[commit] = {path: data for path, data in files.items() if data is not None}
        self.refs[branch] = commit
        return commit


def is_lfs(path):
    return path.endswith(".safetensors")


def oid_of(path, data):
    if is_lfs(path):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class Hub:
    """`repos` is keyed as in a URI: ORG/REPO or datasets/ORG/REPO. `log` has every request."""

    def __init__(self):
        self.repos, self.objects, self.parts, self.log, self.faults = {}, {}, {}, [], []
        self._lock = threading.Lock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()

    def inject(self, pattern, act, times=10**6):
        self.faults.append(Fault(pattern, times, act))

    def requests(self, pattern):
        return [line for line in self.log if re.search(pattern, line)]

    def answer(self, method, path, headers, body):
        line = f"{method} {path}"
        with self._lock:
            self.log.append(line)
            fault = next((f for f in self.faults if f.times and re.search(f.pattern, line)), None)
            if fault:
                fault.times -= 1

        def honest():
            with self._lock:
                try:
                    return _Request(self, headers, body).route(line)
                except Refusal as refusal:
                    return refusal.reply

        return fault.act(honest) if fault else honest()


class _Request:
    def __init__(self, hub, headers, body):
        self.hub, self.headers, self.body = hub, headers, body
        self.token = headers.get("Authorization", "").removeprefix("Bearer ")

    def route(self, line):
        repo = r"((?:datasets/)?[^/]+/[^/]+)"
        line = line.replace(" /api/models/", " /api/repo/").replace(" /api/datasets/", " /api/repo/datasets/")
        if self.token not in ("", WRITE_TOKEN, READ_TOKEN, STRANGER_TOKEN):
            raise Refusal(401, "Invalid credentials in Authorization header")
        for pattern, handler in {
            "POST /api/repos/create": self.create,
            "POST /api/validate-yaml": lambda: Reply(body={"errors": [], "warnings": []}),
            f"GET /api/repo/{repo}/revision/([^/]+)": self.info,
            f"GET /api/repo/{repo}": lambda name: self.info(name, "main"),
            f"GET /api/repo/{repo}/tree/([^/]+)/?(.*)": self.tree,
            f"POST /api/repo/{repo}/preupload/([^/]+)": self.preupload,
            f"POST /api/repo/{repo}/commit/([^/]+)": self.commit,
            rf"POST /{repo}\.git/info/lfs/objects/batch": self.batch,
            r"PUT /lfs/(\w+)": lambda oid: self.store(oid, self.body),
            r"PUT /lfs/(\w+)/(\d+)": self.put_part,
            r"POST /lfs/(\w+)/complete": self.complete,
            "POST /lfs/verify": self.verify,
            f"(?:HEAD|GET) /{repo}/resolve/([^/]+)/(.+)": self.resolve,
        }.items():
            if match := re.fullmatch(pattern, line):
                return handler(*map(unquote, match.groups()))
        raise Refusal(404, f"No route for {line}")

    def repo(self, name, write=False):
        repo = self.hub.repos.get(name)
        if repo is None or (repo.private and self.token not in (WRITE_TOKEN, READ_TOKEN)):
            # Without a token, the Hub does not say whether the repository exists.
            if self.token:
                raise Refusal(404, "Repository not found", "RepoNotFound")
            raise Refusal(401, "Invalid username or password.")
        if write:
            self.require_write()
        return repo

    def require_write(self):
        if self.token != WRITE_TOKEN:
            raise Refusal(403 if self.token else 401, "You need a write token")

    def create(self):
        self.require_write()
        fields = json.loads(self.body)
        prefix = "datasets/" if fields.get("type") == "dataset" else ""
        name = f"{prefix}{fields['organization']}/{fields['name']}"
        status = 409 if name in self.hub.repos else 200
        self.hub.repos.setdefault(name, Repo(fields.get("visibility") == "private"))
        return Reply(status, {"url": f"{self.hub.url}/{name}"})

    def info(self, name, revision):
        repo = self.repo(name)
        fields = {"id": name.removeprefix("datasets/"), "sha": repo.resolve(revision)}
        return Reply(body=fields | {"private": repo.private})

    def tree(self, name, revision, folder):
        prefix, entries = f"{folder}/" if folder else "", {}
        for path, data in self.repo(name).files(revision).items():
            if path.startswith(prefix):
                child, nested, _ = path.removeprefix(prefix).partition("/")
                entry = {"type": "directory" if nested else "file", "path": prefix + child}
                entries[child] = entry | {"size": 0 if nested else len(data), "oid": oid_of(path, data)}
        if not entries:
            raise Refusal(404, f"{folder} does not exist", "EntryNotFound")
        return Reply(body=list(entries.values()))

    def preupload(self, name, revision):
        files = self.repo(name, write=True).files(revision)
        ignored = files.get(".gitignore", b"").decode().split()
        answers = [
            {
                "path": path,
                "uploadMode": "lfs" if is_lfs(path) else "regular",
                "shouldIgnore": any(fnmatch.fnmatch(path, rule) for rule in ignored),
                "oid": oid_of(path, files[path]) if path in files else None,
            }
            for path in (file["path"] for file in json.loads(self.body)["files"])
        ]
        return Reply(body={"files": answers})

    def batch(self, name):
        self.repo(name, write=True)
        objects = json.loads(self.body)["objects"]
        for item in objects:
            if item["oid"] in self.hub.objects:
                continue
            url = f"{self.hub.url}/lfs/{item['oid']}"
            upload, count = {"href": url}, -(-item["size"] // PART_BYTES)
            if count > 1:
                parts = {f"{number:05}": f"{url}/{number}" for number in range(1, count + 1)}
                upload = {"href": f"{url}/complete", "header": {"chunk_size": str(PART_BYTES), **parts}}
            item["actions"] = {"upload": upload, "verify": {"href": f"{self.hub.url}/lfs/verify"}}
        return Reply(body={"transfer": "multipart", "objects": objects})

    def store(self, oid, data):
        if hashlib.sha256(data).hexdigest() != oid:
            raise Refusal(400, "The content does not match its oid")
        self.hub.objects[oid] = data
        return Reply()

    def put_part(self, oid, number):
        etag = hashlib.sha1(self.body).hexdigest()
        self.hub.parts[oid, int(number), etag] = self.body
        return Reply(headers={"ETag": etag})

    def complete(self, oid):
        parts = json.loads(self.body)["parts"]
        return self.store(oid, b"".join(self.hub.parts[oid, p["partNumber"], p["etag"]] for p in parts))

    def verify(self):
        item = json.loads(self.body)
        if len(self.hub.objects.get(item["oid"], b"")) != item["size"]:
            raise Refusal(404, "The object was not uploaded")
        return Reply()

    def commit(self, name, branch):
        repo, changes = self.repo(name, write=True), {}
        head = repo.resolve(branch)
        for line in map(json.loads, self.body.splitlines()):
            key, value = line["key"], line["value"]
            if key == "header":
                if value.get("parentCommit", head) != head:
                    raise Refusal(412, "A commit has happened since. Please refresh and try again.")
            elif key == "file":
                changes[value["path"]] = base64.b64decode(value["content"])
            elif key == "lfsFile" and value["oid"] in self.hub.objects:
                changes[value["path"]] = self.hub.objects[value["oid"]]
            elif key == "deletedFile" and value["path"] in repo.files(head):
                changes[value["path"]] = None
            else:
                raise Refusal(400, f"Cannot apply {key} to {value['path']}")
        commit = repo.commit(changes, branch)
        return Reply(body={"commitOid": commit, "commitUrl": f"{self.hub.url}/{name}/commit/{commit}"})

    def resolve(self, name, revision, path):
        repo = self.repo(name)
        if repo.gated and self.token not in (WRITE_TOKEN, READ_TOKEN):
            raise Refusal(403 if self.token else 401, "Access is restricted", "GatedRepo")
        headers = {"X-Repo-Commit": repo.resolve(revision)}
        data = repo.files(revision).get(path)
        if data is None:
            raise Refusal(404, "Entry not found", "EntryNotFound", headers)
        headers["ETag"] = f'"{oid_of(path, data)}"'
        if is_lfs(path):
            headers |= {"X-Linked-Etag": headers["ETag"], "X-Linked-Size": str(len(data))}
        if wanted := re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", "")):
            headers["Content-Range"] = f"bytes {wanted[1]}-{len(data) - 1}/{len(data)}"
            return Reply(206, data[int(wanted[1]) :], headers)
        return Reply(200, data, headers)


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def _serve(self):
        reply = self.server.hub.answer(self.command, urlsplit(self.path).path, self.headers, self._read())
        body, headers = reply.body, reply.headers
        if not isinstance(body, bytes):
            body, headers = json.dumps(body).encode(), headers | {"Content-Type": "application/json"}
        try:
            self.send_response(reply.status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body[: reply.cut_at])
        except ConnectionError:
            pass  # tests kill clients

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = _serve

    def _read(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size))
            self.rfile.readline()
        self.rfile.readline()
        return b"".join(chunks)

    def log_message(self, *arguments):
        pass
