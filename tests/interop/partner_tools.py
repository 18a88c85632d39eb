"""The tools with which partners sign and encrypt: GnuPG, OpenSSL, OpenSSH and age."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path


def call(*words, **options):
    ran = subprocess.run(list(map(str, words)), capture_output=True, check=False, **options)
    assert ran.returncode == 0, f"{words}: {ran.stderr.decode()}"
    return ran.stdout


class Gpg:
    """A keyring. Keys are known by their names."""

    def __init__(self, home):
        self.home = Path(home)

    def run(self, *words, at=None, passphrase="", **options):
        time = ["--faked-system-time", f"{at}T000000!"] if at else []
        flags = ["--batch", "--yes", "--pinentry-mode", "loopback", "--passphrase", passphrase]
        return call("gpg", "--homedir", self.home, *flags, "--trust-model", "always", *time, *words, **options)

    def generate(self, name, algorithm="ed25519", usage="sign", expires="never", **options):
        self.run("--quick-generate-key", f"<{name}@example.org>", algorithm, usage, expires, **options)
        return name

    def add_subkey(self, name, algorithm, usage, expires="never", **options):
        self.run("--quick-add-key", self.fingerprints(name)[0], algorithm, usage, expires, **options)

    def fingerprints(self, name):
        lines = self.run("--with-colons", "--list-keys", f"<{name}@example.org>").decode().splitlines()
        return [line.split(":")[9] for line in lines if line.startswith("fpr")]

    def public(self, name, *flags):
        return self.run(*flags, "--export", f"<{name}@example.org>")

    def secret(self, name, **options):
        return self.run("--armor", "--export-secret-keys", f"<{name}@example.org>", **options)

    def revoke(self, name):
        certificate = (self.home / f"openpgp-revocs.d/{self.fingerprints(name)[0]}.rev").read_bytes()
        self.run("--import", input=certificate.replace(b":-----BEGIN", b"-----BEGIN"))

    def revoke_subkey(self, name, number):
        script = f"key {number}\nrevkey\ny\n1\n\ny\nsave\n".encode()
        self.run("--command-fd", "0", "--edit-key", self.fingerprints(name)[0], input=script)

    def sign(self, name, content, *flags, **options):
        return self.run("--local-user", f"<{name}@example.org>", *flags, "--detach-sign", input=content, **options)

    def encrypt(self, recipient, content, *flags, signer=None, **options):
        signing = ["--local-user", f"<{signer}@example.org>", "--sign"] if signer else []
        return self.run("-r", f"<{recipient}@example.org>", *signing, *flags, "--encrypt", input=content, **options)


@contextlib.contextmanager
def keyring():
    # The agent's socket is in this folder, and a socket's path must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        try:
            yield Gpg(home)
        finally:
            call("gpgconf", "--homedir", home, "--kill", "all")


class Authority:
    """A CA that `openssl ca` runs. Certificates are known by their common names."""

    CONFIGURATION = """
[ca]
default_ca = own
[own]
database = index.txt
new_certs_dir = .
rand_serial = yes
certificate = ca.pem
private_key = ca.key
default_md = sha256
default_crl_days = 30
policy = any
unique_subject = no
[any]
organizationName = supplied
commonName = supplied
[signer]
basicConstraints = CA:FALSE
keyUsage = digitalSignature
"""
    P256 = ["ec", "-pkeyopt", "ec_paramgen_curve:P-256"]

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        (folder / "ca.cnf").write_text(self.CONFIGURATION)
        (folder / "index.txt").touch()
        files = ["-keyout", "ca.key", "-out", "ca.pem"]
        self.run("req", "-x509", "-newkey", *self.P256, "-nodes", *files, "-subj", "/O=Partner/CN=CA", "-days", 90)

    def run(self, *words, **options):
        return call("openssl", *words, cwd=self.folder, **options)

    def read(self, name):
        return (self.folder / name).read_bytes()

    def issue(self, name, key=P256, period=("-days", 30)):
        files = ["-keyout", f"{name}.key", "-out", "request.pem"]
        self.run("req", "-newkey", *key, "-nodes", *files, "-subj", f"/O=Partner/CN={name}")
        files = ["-in", "request.pem", "-out", f"{name}.pem"]
        self.run("ca", "-batch", "-config", "ca.cnf", "-extensions", "signer", "-notext", *files, *period)
        return self.read(f"{name}.pem")

    def revoke(self, name):
        self.run("ca", "-config", "ca.cnf", "-revoke", f"{name}.pem")

    def crl(self):
        return self.run("ca", "-config", "ca.cnf", "-gencrl")

    def sign_cms(self, name, content, *flags):
        signer = ["-signer", f"{name}.pem", "-inkey", f"{name}.key"]
        return self.run("cms", "-sign", *signer, *(flags or ["-binary", "-outform", "DER"]), input=content)

    def sign_digest(self, name, content, digest="-sha256"):
        return self.run("dgst", digest, "-sign", f"{name}.key", input=content)


def ssh_keygen(path, *kind):
    call("ssh-keygen", "-q", "-N", "", "-f", path, "-t", *(kind or ["ed25519"]))
    return Path(f"{path}.pub").read_bytes()


def ssh_sign(path, content):
    return call("ssh-keygen", "-q", "-Y", "sign", "-n", "file", "-f", path, input=content)


def age_keygen(path):
    """Returns the recipient."""
    call("age-keygen", "-o", path)
    return call("age-keygen", "-y", path).decode().strip()


def age_encrypt(recipient, content, *flags):
    return call("age", "-r", recipient, *flags, input=content)


@contextlib.contextmanager
def ssh_agent(*flags):
    """Gives the environment in which a new agent is found."""
    with tempfile.TemporaryDirectory() as folder:
        socket = f"{folder}/agent"
        with subprocess.Popen(["ssh-agent", "-D", "-a", socket, *flags], stdout=subprocess.PIPE) as agent:
            agent.stdout.readline()
            try:
                yield os.environ | {"SSH_AUTH_SOCK": socket}
            finally:
                agent.terminate()
