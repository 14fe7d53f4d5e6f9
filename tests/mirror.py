"""A mirror on the loopback interface. It serves the built-in sample as any MNIST, and noise as CIFAR."""

import contextlib
import gzip
import hashlib
import io
import pickle
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

from flowvision.datasets import FashionMNISTSample
from flowvision.datasets.files import Remote

CIFAR_SIZES = {True: 50, False: 10}


def cifar_split(classes, train):
    """Return the images, NHWC, and the labels."""
    rng, size = np.random.default_rng([classes, train]), CIFAR_SIZES[train]
    return rng.integers(0, 256, (size, 32, 32, 3), np.uint8), rng.integers(0, classes, size).tolist()


def cifar_files(classes, binary):
    """Return the files of one edition, by their paths."""
    names = [f"class_{number}" for number in range(classes)]
    if classes == 10:
        folder, prefix = f"cifar-10-batches-{'bin' if binary else 'py'}", ""
        splits = {True: [f"data_batch_{number}" for number in range(1, 6)], False: ["test_batch"]}
        meta = "batches.meta.txt" if binary else "batches.meta"
    else:
        folder, prefix = f"cifar-100-{'binary' if binary else 'python'}", "fine_"
        splits = {True: ["train"], False: ["test"]}
        meta = "fine_label_names.txt" if binary else "meta"
    files = {meta: "\n".join([*names, "\n"]).encode() if binary else pickle.dumps({f"{prefix}label_names": names})}
    for train, batches in splits.items():
        images, labels = cifar_split(classes, train)
        records = np.column_stack([labels, images.transpose(0, 3, 1, 2).reshape(len(images), -1)]).astype(np.uint8)
        for name, rows in zip(batches, np.split(records, len(batches)), strict=True):
            if binary:
                files[f"{name}.bin"] = np.hstack([rows[:, : classes // 100] // 5, rows]).tobytes()
            else:
                files[name] = pickle.dumps({"data": rows[:, 1:], f"{prefix}labels": rows[:, 0].tolist()}, 2)
    return {f"{folder}/{name}": content for name, content in files.items()}


def archive_of(files):
    """Return a .tar.gz of files by path. A string in place of the content is the target of a link."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        for path, content in files.items():
            member = tarfile.TarInfo(path)
            if isinstance(content, str):
                member.type, member.linkname = tarfile.SYMTYPE, content
                tar.addfile(member)
            else:
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return gzip.compress(packed.getvalue(), 1, mtime=0)


IDX_FILES = {path.name: path.read_bytes() for path in sorted(FashionMNISTSample(False).raw_folder.glob("*.gz"))}
FILES = IDX_FILES | {
    f"cifar-{classes}-{edition}.tar.gz": archive_of(cifar_files(classes, edition == "binary"))
    for classes in (10, 100)
    for edition in ("python", "binary")
}


def resources(like, files=FILES):
    """Return the records of what the mirror serves in place of these files."""

    def record(file):
        packed = files[file.name]
        content = gzip.decompress(packed)
        inner = file.unpacked_sha256 and hashlib.sha256(content).hexdigest()
        return Remote(file.name, len(content), hashlib.sha256(packed).hexdigest(), inner)

    return list(map(record, like))


class _Handler(BaseHTTPRequestHandler):
    """The first part of the path lists ways to behave, joined by +."""

    def do_GET(self):
        start = int(self.headers.get("Range", "bytes=0-")[len("bytes=") : -1])
        self.server.requests.append(self.path)
        self.server.starts.append(start)
        _, ways, *_, name = self.path.partition("?")[0].split("/")
        ways, body = set(ways.split("+")), self.server.files.get(name)
        if "stalled" in ways:
            self.server.closing.wait(30)
        elif body is None or ways & {"missing", "busy"}:
            self.send_error(503 if "busy" in ways else 404)
        else:
            with contextlib.suppress(OSError):  # The client has moved on.
                self.send_file(ways, body, 0 if ways & {"rangeless", "html"} else start)

    def send_file(self, ways, body, start):
        if "wrong" in ways:
            body = body[:20] + body[:19:-1]
        if "regzipped" in ways:
            body = gzip.compress(gzip.decompress(body), 0, mtime=0)
        if "html" in ways:
            body = b"<html>Sign in</html>"
        if start >= len(body):
            self.send_error(416)
            return
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
        if "endless" not in ways:
            self.send_header("Content-Length", str(len(body) - start))
        if "encoded" in ways:
            self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        step = 10 if "crawling" in ways else 4000 if "slow" in ways else len(body) // 3 + 1
        for position in range(start, len(body), step):
            self.wfile.write(body[position : position + step])
            if "hanging" in ways:
                self.server.closing.wait(30)
            if ways & {"cut", "hanging"} or (ways & {"slow", "crawling"} and self.server.closing.wait(0.01)):
                return
        while "endless" in ways:
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.files, server.requests, server.starts, server.closing = dict(FILES), [], [], threading.Event()
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
