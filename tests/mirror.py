"""A mirror on the loopback interface that serves the built-in sample as if it were Fashion-MNIST."""

import gzip
import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from flowvision.datasets import FashionMNISTSample
from flowvision.datasets.files import Remote

FILES = {path.name: path.read_bytes() for path in sorted(FashionMNISTSample(train=False).raw_folder.glob("*.gz"))}


def resources(like):
    contents = [(file.name, gzip.decompress(FILES[f"{file.name}.gz"])) for file in like]
    return [Remote(name, len(content), hashlib.sha256(content).hexdigest()) for name, content in contents]


class _Handler(BaseHTTPRequestHandler):
    """The first part of the path says how to behave."""

    def do_GET(self):
        self.server.requests.append(self.path)
        _, behaviour, *_, name = self.path.split("/")
        body = FILES[name]
        if behaviour == "missing":
            self.send_error(404)
            return
        if behaviour == "stalled":
            self.server.closing.wait(30)
            return
        body = {"wrong": gzip.compress(b"other data"), "html": b"<html>Sign in</html>"}.get(behaviour, body)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        if behaviour == "encoded":
            self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if behaviour == "cut" else body)

    def log_message(self, *arguments):
        pass


@contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.requests, server.closing = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
