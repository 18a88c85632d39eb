"""A certificate authority that nothing else trusts."""

import ipaddress
import ssl
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PEM = serialization.Encoding.PEM


class Authority:
    """`ca` is its certificate's file. `server` has the key and the certificate of a server on this machine."""

    def __init__(self, folder):
        folder.mkdir()
        self.ca, self.server = folder / "ca.pem", folder / "server.pem"
        own, servers = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())
        self.ca.write_bytes(certificate("authority", own, own, x509.BasicConstraints(ca=True, path_length=0)))
        names = [x509.IPAddress(ipaddress.ip_address("127.0.0.1")), *map(x509.DNSName, ["s3.test", "*.s3.test"])]
        key = servers.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        self.server.write_bytes(key + certificate("server", servers, own, x509.SubjectAlternativeName(names)))

    def context(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.server)
        return context


def certificate(subject, key, issuers_key, extension):
    now = datetime.now(UTC)
    subject, issuer = (x509.Name.from_rfc4514_string(f"CN={name}") for name in (subject, "authority"))
    day = timedelta(days=1)
    draft = x509.CertificateBuilder(
        issuer, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
    )
    return draft.add_extension(extension, critical=False).sign(issuers_key, hashes.SHA256()).public_bytes(PEM)
