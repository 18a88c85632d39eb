"""A reviewer's FIDO security key. No device is at hand, so the test is the agent that would talk to one.

`ssh-keygen -Y verify` confirms that the stand-in signs as a real device does.
"""

import base64
import contextlib
import hashlib
import socket
import struct
import tempfile
import threading

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from partner_site import orders
from partner_tools import call

KIND = b"sk-ssh-ed25519@openssh.com"
LIST_KEYS, KEY_LIST, SIGN, SIGNATURE = 11, 12, 13, 14
WAS_TOUCHED = 1


def strings(*values):
    return b"".join(struct.pack(">I", len(value)) + value for value in values)


class SecurityKey:
    def __init__(self, flags):
        self.secret = Ed25519PrivateKey.generate()
        self.blob = strings(KIND, self.secret.public_key().public_bytes_raw(), b"ssh:")
        self.line = KIND + b" " + base64.b64encode(self.blob) + b"\n"
        self.flags = flags

    def answer(self, request):
        if request[0] == LIST_KEYS:
            return struct.pack(">BI", KEY_LIST, 1) + strings(self.blob, b"")
        assert request[0] == SIGN
        message = request[1 + 4 + len(self.blob) + 4 : -4]
        state = struct.pack(">BI", self.flags, 7)
        signed = hashlib.sha256(b"ssh:").digest() + state + hashlib.sha256(message).digest()
        return bytes([SIGNATURE]) + strings(strings(KIND, self.secret.sign(signed)) + state)

    def serve(self, listener):
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as connection, connection.makefile("rb") as reader:
                    while length := reader.read(4):
                        connection.sendall(strings(self.answer(reader.read(struct.unpack(">I", length)[0]))))

    @contextlib.contextmanager
    def agent(self):
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"{folder}/agent")
            listener.listen()
            threading.Thread(target=self.serve, args=[listener], daemon=True).start()
            yield {"SSH_AUTH_SOCK": f"{folder}/agent"}
            listener.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def key(gate):
    key = SecurityKey(WAS_TOUCHED)
    (gate.root / "keys/reviewer1.pub").write_bytes(key.line)
    return key


def test_the_stand_in_signs_as_openssh_expects(gate, key):
    (gate.root / "allowed").write_bytes(b"reviewer1 " + key.line)
    with key.agent() as environment:
        words = ["ssh-keygen", "-Y", "sign", "-n", "file", "-f", gate.root / "keys/reviewer1.pub"]
        (gate.root / "signature").write_bytes(call(*words, input=b"text", env=environment | {"PATH": "/usr/bin"}))
    files = ["-f", gate.root / "allowed", "-s", gate.root / "signature"]
    assert b"Good" in call("ssh-keygen", "-Y", "verify", "-n", "file", "-I", "reviewer1", *files, input=b"text")


def test_a_reviewer_approves_with_it(gate, key):
    gate.configure()
    request = gate.send(orders())
    with key.agent() as environment:
        words = ["approve", request["id"], "--key", "keys/reviewer1.pub", "--reason", "fine"]
        assert "is published" in gate.text(*words, **environment)
    assert gate.evidence(request)[1]["approvers"] == ["reviewer1"]
    gate.verify()
