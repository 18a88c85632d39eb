"""An S3 endpoint before SeaweedFS, with credentials that expire, and a way to watch and hold requests."""

import contextlib
import http.client
import math
import secrets
import threading
import time
from dataclasses import dataclass
from urllib.parse import parse_qs, unquote, urlsplit
from xml.etree import ElementTree

from servers import ACCESS_KEY, BUCKET, SECRET_KEY
from web import Mock, Reply, is_signed, sign

FORWARDED = {"range", "content-type", "content-md5", "if-match", "if-none-match", "x-amz-copy-source"}
NOT_RETURNED = {"connection", "transfer-encoding", "content-length"}


@dataclass
class Identity:
    key: str
    secret: str
    token: str | None
    prefix: str
    expires: float
    may_list: str | None = None

    def environment(self):
        token = {"AWS_SESSION_TOKEN": self.token} if self.token else {}
        return {"AWS_ACCESS_KEY_ID": self.key, "AWS_SECRET_ACCESS_KEY": self.secret, **token}


class Hold:
    """Keeps back the first request that matches, until the test says what becomes of it."""

    def __init__(self, matches):
        self.matches = matches
        self.request = None
        self.released = threading.Event()
        self.is_dropped = False

    def release(self):
        self.released.set()

    def drop(self):
        self.is_dropped = True
        self.released.set()


def refusal(status, code):
    body = f"<?xml version='1.0' encoding='UTF-8'?><Error><Code>{code}</Code><Message>{code}</Message></Error>"
    return Reply(status, body.encode(), {"Content-Type": "application/xml"})


class Front(Mock):
    def __init__(self, seaweed, tls=None):
        super().__init__(tls)
        self.behind = seaweed.endpoint
        self.identities = {}
        self.holds = []
        self.lock = threading.Lock()
        # Replies that the next requests get in place of their own.
        self.faults = []

    def __exit__(self, *_):
        for hold in self.holds:
            hold.drop()
        super().__exit__()

    def issue(self, prefix="", lifetime=None, may_list=None):
        """Credentials for the keys under `prefix`. With a lifetime in seconds, they have a session token.

        Under the prefix `may_list`, they can list the keys and do nothing else.
        """
        token = lifetime and f"session/{secrets.token_hex(12)}+="
        expires = time.time() + lifetime if lifetime else math.inf
        identity = Identity(f"AK{secrets.token_hex(9).upper()}", f"s3-{secrets.token_hex(16)}", token, prefix, expires)
        identity.may_list = may_list
        self.identities[identity.key] = identity
        return identity

    def hold(self, method, part, key=None):
        def matches(request):
            return request.method == method and part in request.path and key in (None, request.access_key)

        self.holds.append(Hold(matches))
        return self.holds[-1]

    def answer(self, request):
        with self.lock:
            hold = next((hold for hold in self.holds if not hold.request and hold.matches(request)), None)
            if hold:
                hold.request = request
            if self.faults:
                return self.faults.pop(0)
        if hold and hold.released.wait() and hold.is_dropped:
            return refusal(503, "ServiceUnavailable")
        target = request.target
        if request.headers["Host"].startswith(f"{BUCKET}."):
            target = f"/{BUCKET}{target}"
        self.authorise(request, target)
        return self.forward(request, target)

    def authorise(self, request, target):
        identity = self.identities.get(request.access_key)
        if not identity:
            raise refusal(403, "InvalidAccessKeyId")
        if not is_signed(request, identity.secret, "s3"):
            raise refusal(403, "SignatureDoesNotMatch")
        if request.headers["X-Amz-Security-Token"] != identity.token:
            raise refusal(400, "InvalidToken")
        if time.time() > identity.expires:
            raise refusal(400, "ExpiredToken")
        allowed = [identity.prefix]
        if identity.may_list and "list-type" in request.query:
            allowed.append(identity.may_list)
        if not all(key.startswith(tuple(allowed)) for key in keys_of(request.body, target)):
            raise refusal(403, "AccessDenied")

    def forward(self, request, target):
        """Without the headers that ask for encryption, since SeaweedFS has no key service here."""
        headers = {name: value for name, value in request.headers.items() if name.lower() in FORWARDED}
        headers = sign(request.method, self.behind + target, headers, ACCESS_KEY, SECRET_KEY)
        with contextlib.closing(http.client.HTTPConnection(urlsplit(self.behind).netloc)) as connection:
            connection.request(request.method, target, request.body, headers)
            answer = connection.getresponse()
            returned = {name: value for name, value in answer.getheaders() if name.lower() not in NOT_RETURNED}
            if request.method == "HEAD":
                returned["Content-Length"] = answer.getheader("Content-Length", "0")
            return Reply(answer.status, answer.read(), returned)


def keys_of(body, target):
    """The objects that a request with a path-style target touches, or the prefix that it lists."""
    parts = urlsplit(target)
    key = unquote(parts.path).removeprefix(f"/{BUCKET}").removeprefix("/")
    query = parse_qs(parts.query, keep_blank_values=True)
    if "delete" in query:
        return [element.text for element in ElementTree.fromstring(body).findall(".//{*}Key")]
    return [key] if key else query.get("prefix", [""])
