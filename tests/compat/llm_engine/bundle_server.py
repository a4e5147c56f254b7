"""A bundle's server. It answers with what it was sent, and does what `args` asks for."""

import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200 if self.path == "/readyz" else 404, b"{}")

    def do_POST(self):
        args = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path.startswith("/v1/") and self.path != "/v1/completions":
            return self.reply(404, b"{}")
        while "gate" in args and not Path(args["gate"]).exists():
            time.sleep(0.05)
        if self.path == "/flow" or args.get("stream"):
            events = b': hello\r\ndata: {"n":\r\ndata: 1}\r\n\r\ndata: plain text\n\n'
            return self.reply(200, events, "text/event-stream")
        seen = {"path": self.path, "args": args, "word": os.environ.get("WORD")}
        return self.reply(args.get("status", 200), json.dumps(seen).encode())

    def reply(self, status, body, kind="application/json"):
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(body)))
        self.send_header("connection", "close")
        self.end_headers()
        self.wfile.write(body)


ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
