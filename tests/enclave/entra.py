"""A mock of one tenant of Microsoft Entra, whose ID tokens have the claims that Microsoft's reference describes."""

import base64
import json
import time
from urllib.parse import parse_qsl, urlencode

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding, rsa
from web import Mock, Reply

TENANT = "0b7c5d52-3f0e-4a57-9d5c-6a1e2f4b8c90"
SUPPORTED = {
    "response_types_supported": ["code", "id_token", "code id_token", "id_token token"],
    "subject_types_supported": ["pairwise"],
    "id_token_signing_alg_values_supported": ["RS256"],
}
# The scope that each claim needs. There is never an `email_verified`.
SCOPES = {"email": "email", "xms_edov": "email", "oid": "profile", "preferred_username": "profile"}


def encoded(content):
    return base64.urlsafe_b64encode(content).rstrip(b"=").decode()


def public_jwk(key, name):
    modulus = key.public_key().public_numbers().n.to_bytes(key.key_size // 8)
    return {"kty": "RSA", "use": "sig", "kid": name, "n": encoded(modulus), "e": "AQAB"}


class Entra(Mock):
    """Whoever visits is signed in at once, with the claims of `account`."""

    def __init__(self):
        super().__init__()
        self.issuer = f"{self.url}/{TENANT}/v2.0"
        self.key = rsa.generate_private_key(65537, 2048)
        self.other_keys = []
        self.header = {"typ": "JWT", "alg": "RS256", "kid": "1"}
        self.left_out = []
        self.account = {}
        self.asked = None

    def answer(self, request):
        tenant = f"{self.url}/{TENANT}"
        match request.path.removeprefix(f"/{TENANT}/"):
            case "v2.0/.well-known/openid-configuration":
                endpoints = {f"{name}_endpoint": f"{tenant}/oauth2/v2.0/{name}" for name in ["authorization", "token"]}
                endpoints |= SUPPORTED
                return Reply(200, endpoints | {"issuer": self.issuer, "jwks_uri": f"{tenant}/discovery/v2.0/keys"})
            case "discovery/v2.0/keys":
                others = [public_jwk(key, f"other-{number}") for number, key in enumerate(self.other_keys)]
                return Reply(200, {"keys": [*others, public_jwk(self.key, "1")]})
            case "oauth2/v2.0/authorization":
                self.asked = request.query
                back = urlencode({"code": "granted", "state": self.asked["state"]})
                return Reply(302, headers={"Location": f"{self.asked['redirect_uri']}?{back}"})
            case "oauth2/v2.0/token" if dict(parse_qsl(request.body.decode()))["code"] == "granted":
                return Reply(200, {"token_type": "Bearer", "access_token": "unused", "id_token": self.id_token()})
        return Reply(404)

    def id_token(self):
        scopes = self.asked["scope"].split()
        claims = {name: value for name, value in self.account.items() if SCOPES.get(name, "openid") in scopes}
        claims |= {"iss": self.issuer, "tid": TENANT, "aud": self.asked["client_id"], "nonce": self.asked["nonce"]}
        claims |= {"sub": "differs-for-each-application", "ver": "2.0", "exp": int(time.time()) + 600}
        claims["iat"] = int(time.time())
        claims = {name: value for name, value in claims.items() if name not in self.left_out}
        signed = ".".join(encoded(json.dumps(part).encode()) for part in (self.header, claims))
        return f"{signed}.{encoded(self.key.sign(signed.encode(), padding.PKCS1v15(), hashes.SHA256()))}"
