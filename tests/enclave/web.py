"""What the mocks share: a small HTTP server, and AWS signatures as botocore makes them."""

import contextlib
import hashlib
import json
import re
import socket
import threading
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from botocore.auth import S3SigV4Auth, SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from servers import REGION

SIGNATURE = re.compile(r"AWS4-HMAC-SHA256 Credential=([^/]+)/[^,]+, ?SignedHeaders=([^,]+), ?Signature=(\w+)")


@dataclass
class Request:
    method: str
    target: str
    headers: Message
    body: bytes
    status: int | None = None

    @property
    def path(self):
        return urlsplit(self.target).path

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.target).query, keep_blank_values=True))

    @property
    def access_key(self):
        signed = SIGNATURE.fullmatch(self.headers.get("Authorization", ""))
        return signed and signed[1]

    def json(self):
        return json.loads(self.body)


class Reply(Exception):
    """Returned or raised. A body that is not bytes is sent as JSON."""

    def __init__(self, status, body=b"", headers=()):
        self.status, self.body, self.headers = status, body, dict(headers)
        if not isinstance(body, bytes):
            self.body = json.dumps(body).encode()
            self.headers["Content-Type"] = "application/json"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        # Clients are killed on purpose.
        with contextlib.suppress(OSError):
            super().handle()

    def read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline() or b"0", 16):
            body += self.rfile.read(size + 2)[:size]
        self.rfile.readline()
        return body

    def serve(self):
        request = Request(self.command, self.path, self.headers, self.read_body())
        self.server.requests.append(request)
        try:
            reply = self.server.answer(request)
        except Reply as raised:
            reply = raised
        request.status = reply.status
        self.send_response_only(reply.status)
        for name, value in ({"Content-Length": len(reply.body)} | reply.headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve


class Mock(ThreadingHTTPServer):
    """Serves on loopback within a `with` block, and keeps every request. By itself it only counts its visitors."""

    request_queue_size = socket.SOMAXCONN

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.requests = []
        self.connections = 0

    def server_bind(self):
        # HTTPServer would look up its own name.
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]

    def verify_request(self, *_):
        self.connections += 1
        return True

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def answer(self, request):
        return Reply(404)


def is_signed(request, secret, service):
    found = SIGNATURE.fullmatch(request.headers.get("Authorization", ""))
    if not found or "X-Amz-Date" not in request.headers:
        return False
    key, names, signature = found[1], found[2].split(";"), found[3]
    # As S3 does, so that no header of its own can be added on the way.
    required = {"host"} | {name.lower() for name in request.headers if name.lower().startswith("x-amz-")}
    hashes = (None, "UNSIGNED-PAYLOAD", hashlib.sha256(request.body).hexdigest())
    if required - {"x-amz-content-sha256", *names} or request.headers["X-Amz-Content-SHA256"] not in hashes:
        return False
    headers = {name: ",".join(request.headers.get_all(name, [])) for name in names}
    url = f"http://{request.headers['Host']}{request.path}"
    copy = AWSRequest(request.method, url, headers, request.body, params=request.query)
    copy.context["timestamp"] = request.headers["X-Amz-Date"]
    signer = (S3SigV4Auth if service == "s3" else SigV4Auth)(Credentials(key, secret), service, REGION)
    # botocore would leave out some that a client is free to sign, such as User-Agent.
    signer.headers_to_sign = lambda signed: signed.headers
    return signer.signature(signer.string_to_sign(copy, signer.canonical_request(copy)), copy) == signature


def sign(method, url, headers, key, secret, payload="UNSIGNED-PAYLOAD"):
    """The headers of a request to S3, with its signature."""
    parts = urlsplit(url)
    query = parse_qsl(parts.query, keep_blank_values=True)
    request = AWSRequest(method, parts._replace(query="").geturl(), headers, params=dict(query))
    signer = S3SigV4Auth(Credentials(key, secret), "s3", REGION)
    signer.payload = lambda _: payload
    signer.add_auth(request)
    return dict(request.headers)
