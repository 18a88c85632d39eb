"""Who may call the mock catalog, and how it lets them reach a table's files."""

import base64
import math
import secrets
import time
from urllib.parse import parse_qsl, unquote_plus, urlsplit

from front import keys_of
from rest_tables import error, key_of
from servers import BUCKET, REGION
from web import Reply, is_signed, sign


class Open:
    def admit(self, request):
        pass


class Bearer:
    def __init__(self):
        self.tokens = {}
        self.ended_status = 401

    def issue(self, lifetime=math.inf):
        token = f"bearer-{secrets.token_hex(16)}"
        self.tokens[token] = time.time() + lifetime
        return token

    def end_all(self):
        self.tokens = dict.fromkeys(self.tokens, 0)

    def admit(self, request):
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme != "Bearer" or token not in self.tokens:
            raise error(401, "NotAuthorizedException")
        if time.time() > self.tokens[token]:
            kind = {401: "NotAuthorizedException", 419: "AuthenticationTimeoutException"}[self.ended_status]
            raise error(self.ended_status, kind)


class OAuth(Bearer):
    def __init__(self, scope="catalog", lifetime=3600):
        super().__init__()
        self.scope, self.lifetime = scope, lifetime
        # With characters that a form has to escape.
        self.client_id, self.secret = "icelock", f"client+{secrets.token_hex(16)}&="

    def grant(self, request):
        form = dict(parse_qsl(request.body.decode()))
        client = [form.get("client_id"), form.get("client_secret")]
        scheme, _, basic = request.headers.get("Authorization", "").partition(" ")
        if scheme == "Basic":
            client = list(map(unquote_plus, base64.b64decode(basic).decode().split(":", 1)))
        if request.headers.get_content_type() != "application/x-www-form-urlencoded":
            return Reply(400, {"error": "invalid_request"})
        if form.get("grant_type") != "client_credentials":
            return Reply(400, {"error": "unsupported_grant_type"})
        if client != [self.client_id, self.secret]:
            return Reply(401, {"error": "invalid_client"})
        if form.get("scope") != self.scope:
            return Reply(400, {"error": "invalid_scope"})
        granted = {"access_token": self.issue(self.lifetime), "token_type": "bearer", "expires_in": self.lifetime}
        return Reply(200, granted | {"issued_token_type": "urn:ietf:params:oauth:token-type:access_token"})


class SigV4:
    def __init__(self, identity, service):
        self.identity, self.service = identity, service

    def admit(self, request):
        claimed = (request.access_key, request.headers["X-Amz-Security-Token"])
        is_known = claimed == (self.identity.key, self.identity.token)
        if not (is_known and is_signed(request, self.identity.secret, self.service)):
            raise error(403, "ForbiddenException")


class Vending:
    """Credentials for one table's folder, in `storage-credentials` or, as older servers have it, in `config`."""

    mechanism = "vended-credentials"

    def __init__(self, front, lifetime=3600, field="storage-credentials"):
        self.front, self.lifetime, self.field = front, lifetime, field
        self.issued = []

    def credentials(self, location):
        identity = self.front.issue(key_of(location) + "/", self.lifetime)
        self.issued.append(identity)
        config = {"s3.access-key-id": identity.key, "s3.secret-access-key": identity.secret}
        config["s3.session-token"] = identity.token
        config["s3.session-token-expires-at-ms"] = str(int(identity.expires * 1000))
        return {"prefix": location, "config": config}

    def delegate(self, location):
        own = self.credentials(location)
        if self.field == "config":
            return {"config": own["config"]}
        # The longest prefix that matches counts, wherever it stands.
        return {"storage-credentials": [self.credentials(location + "/elsewhere"), own]}


class Signing:
    """At the table's own /sign route, or with `properties`, at the older one for the whole catalog."""

    mechanism = "remote-signing"
    OLDER_ROUTE = "v1/aws/s3/sign"

    def __init__(self, front, properties=None):
        self.identity = front.issue()
        self.properties = properties
        self.ticket = secrets.token_hex(8)
        # Changes the address that the signer answers with.
        self.redirect = lambda uri: uri
        # Lakekeeper up to 0.13.3 signs no request that names a bucket and no key.
        self.signs_listings = True

    def delegate(self, location):
        config = {"s3.remote-signing-enabled": "true"}
        if self.properties:
            return {"config": config | self.properties}
        static = {"properties": {"ticket": self.ticket}, "headers": {"X-Ticket": [self.ticket]}}
        return {"config": config, "remote-signing-config": static}

    def sign(self, request, locations):
        asked = request.json()
        tickets = (request.headers["X-Ticket"], (asked.get("properties") or {}).get("ticket"))
        if asked["region"] != REGION or not (self.properties or tickets == (self.ticket, self.ticket)):
            raise error(400, "BadRequestException", "the region or the remote-signing-config was not passed on")
        if not self.signs_listings and urlsplit(asked["uri"]).path.strip("/") == BUCKET:
            raise error(400, "UriNotS3", "URI does not match S3 host or path style")
        folders = tuple(key_of(location) + "/" for location in locations)
        if not all(key.startswith(folders) for key in keys_of(asked.get("body"), asked["uri"])):
            raise error(403, "ForbiddenException", "that is not in the table's folder")
        headers = {name: ",".join(values) for name, values in asked["headers"].items()}
        uri = self.redirect(asked["uri"])
        signed = sign(asked["method"], uri, headers, self.identity.key, self.identity.secret)
        return {"uri": uri, "headers": {name: [value] for name, value in signed.items()}}
