"""Servers on loopback for tests and benchmarks: a web server that can misbehave, and S3."""

import logging
import re
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

BUCKET = "runs"


class _Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        server = self.server
        server.requests.append((self.path, self.headers.get("Authorization")))
        fault = server.fault(self.path)
        if fault == "silence":
            server.closing.wait()
        elif isinstance(fault, bytes):
            self._send(200, fault, {"Content-Type": "application/json"})
        elif isinstance(fault, tuple):
            self._send(fault[0], b"", fault[1])
        elif fault:
            self.send_error(fault)
        elif server.ranges and "Range" in self.headers and self._file().is_file():
            self._send_range()
        else:
            super().do_GET()

    def _file(self):
        return Path(self.translate_path(self.path))

    def _send_range(self):
        first, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"]).groups())
        with self._file().open("rb") as stream:
            stream.seek(first)
            body = stream.read(last + 1 - first)
        if not body:
            self.send_error(416)
            return
        span = f"bytes {first}-{first + len(body) - 1}/{self._file().stat().st_size}"
        written = self.date_time_string(self._file().stat().st_mtime)
        dated = {"Last-Modified": written} if self.server.dates else {}
        self._send(206, body, {"Content-Range": span} | dated)

    def _send(self, status, body, headers):
        self.server.sent.append(len(body))
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


class WebServer(ThreadingHTTPServer):
    """`fault(path)` may give a status, with headers or not, a JSON body, or "silence"."""

    request_queue_size = 64

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), partial(_Handler, directory=str(folder)))
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fault = lambda path: None
        self.ranges = self.dates = True
        self.requests, self.sent = [], []
        self.closing = threading.Event()

    def handle_error(self, *_):
        pass  # a client that hangs up


@contextmanager
def web_server(folder):
    with WebServer(folder) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


def s3_environment(endpoint):
    """Dummy credentials, and no way to find real ones or a real store."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy-key",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": "/dev/null",
        "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


class S3Server:
    """moto's S3, counting the bytes that it sends."""

    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._app = create_backend_app("s3")
        self.sent = []
        self.http = make_server("127.0.0.1", 0, self._counting, threaded=True)
        self.url = f"http://127.0.0.1:{self.http.server_port}"

    def _counting(self, environ, start_response):
        for block in self._app(environ, start_response):
            self.sent.append(len(block))
            yield block

    def upload(self, folder, prefix):
        """The URL of the uploaded folder."""
        import boto3

        client = boto3.client(
            "s3",
            endpoint_url=self.url,
            aws_access_key_id="dummy-key",
            aws_secret_access_key="dummy-secret",
            region_name="us-east-1",
        )
        client.create_bucket(Bucket=BUCKET)
        for file in filter(Path.is_file, folder.rglob("*")):
            key = f"{prefix}/{file.relative_to(folder)}"
            client.put_object(Bucket=BUCKET, Key=key, Body=file.read_bytes())
        return f"s3://{BUCKET}/{prefix}"


@contextmanager
def s3_server():
    server = S3Server()
    threading.Thread(target=server.http.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.http.shutdown()
        server.http.server_close()
