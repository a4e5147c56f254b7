import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Loopback:
    """An HTTP server in a thread. `answer(request)` gives a status, headers and a body."""

    def __init__(self, answer=None):
        self.seen = []
        if answer:
            self.answer = answer
        outer = self

        class Handler(BaseHTTPRequestHandler):
            def respond(self):
                self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
                outer.seen.append(self)
                status, headers, body = outer.answer(self)
                self.send_response(status)
                if isinstance(body, bytes):
                    headers, body = {"Content-Length": len(body), **headers}, [body]
                for name, value in headers.items():
                    self.send_header(name, str(value))
                self.end_headers()
                for part in body if self.command != "HEAD" else ():
                    self.wfile.write(part)

            do_GET = do_HEAD = do_POST = respond

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *_: None
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
