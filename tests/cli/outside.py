"""A Hub and a package index on loopback, so that no test of bad input leaves the machine."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c" * 40


class Outside(ThreadingHTTPServer):
    """Has the models org/tiny, org/gated and org/huge. Its index never answers."""

    def __init__(self, weights, caches):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = {path.name: path.read_bytes() for path in weights.iterdir()}
        self.index_asked, self.closing = threading.Event(), threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.cache = caches / "stoker"
        self.env = {
            "HF_ENDPOINT": self.url,
            "HF_HUB_CACHE": str(caches / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_EXTRA_INDEX_URL": "",
            "STOKER_CACHE": str(self.cache),
            **dict.fromkeys(
                ("PIP_INDEX_URL", "UV_INDEX_URL", "UV_DEFAULT_INDEX"), f"{self.url}/simple"
            ),
        }
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = self.path.partition("?")[0], self.server.files
        if path.startswith("/simple"):
            self.server.index_asked.set()
            self.server.closing.wait()
        elif "org/gated" in path:
            self.reply(403, {"X-Error-Code": "GatedRepo"})
        elif "org/tiny" not in path and "org/huge" not in path:
            self.reply(404, {"X-Error-Code": "RepoNotFound"})
        elif "/resolve/" in path:
            body = files[path.rpartition("/")[2]]
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}
            self.reply(200, headers, body)
        elif not path.endswith(("/main", COMMIT)):
            self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        else:
            sizes = {name: len(body) for name, body in files.items()}
            if "org/huge" in path:
                sizes["tokenizer.json"] = 10**16
            listed = [{"rfilename": name, "size": size} for name, size in sizes.items()]
            self.reply(200, {}, json.dumps({"id": "x", "sha": COMMIT, "siblings": listed}).encode())

    do_HEAD = do_GET

    def reply(self, status, headers, body=b"{}"):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
