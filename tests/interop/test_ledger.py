"""The ledger's formats, verified from their specifications without icelock."""

import base64
import hashlib
import json
import sqlite3
import subprocess
from contextlib import closing

import pytest
from cryptography.hazmat.primitives.serialization import load_ssh_public_key


@pytest.fixture
def entries(site):
    site.declare([{"name": "a", "logicalType": "integer"}])
    (site.root / "rows.csv").write_text("a\n1\n")
    site.decide("approve", site.deliver("rows.csv"))
    return [body for (body,) in query(site, "SELECT body FROM entries ORDER BY position")]


def query(site, sql, *arguments):
    with closing(sqlite3.connect(site.root / "state/ledger.db")) as ledger:
        return ledger.execute(sql, arguments).fetchall()


def tree_hash(leaves):
    if len(leaves) == 1:
        return hashlib.sha256(b"\x00" + leaves[0].encode()).digest()
    split = 1 << (len(leaves) - 1).bit_length() - 1
    return hashlib.sha256(b"\x01" + tree_hash(leaves[:split]) + tree_hash(leaves[split:])).digest()


def test_a_checkpoint_is_a_signed_note_over_the_rfc_6962_root(site, entries):
    body, signature_line = site.run("audit", "checkpoint")["note"].split("\n\n")
    origin, size, root = body.split("\n")
    assert (int(size), base64.b64decode(root)) == (len(entries), tree_hash(entries))

    key = load_ssh_public_key((site.root / "keys/site.pub").read_bytes())
    dash, name, encoded = signature_line.split()
    signature = base64.b64decode(encoded)
    assert (dash, name) == ("\N{EM DASH}", origin)
    assert signature[:4] == hashlib.sha256(name.encode() + b"\n\x01" + key.public_bytes_raw()).digest()[:4]
    key.verify(signature[4:], f"{body}\n".encode())


def test_ssh_keygen_verifies_a_decision(site, entries):
    [decision] = [entry for entry in map(json.loads, entries) if entry["event"] == "decided"]
    [(salt, reason)] = query(site, "SELECT salt, body FROM annexes WHERE digest = ?", decision["reason"])
    assert json.loads(reason) == "as agreed"
    assert decision["reason"] == "sha256:" + hashlib.sha256(f"{salt}\n{reason}".encode()).hexdigest()

    fields = {"site": site.run("audit", "checkpoint")["origin"], **decision}
    lines = [f"{name}: {fields[name]}\n" for name in ("site", "request", "verdict", "digest", "reason")]
    (site.root / "allowed").write_text("reviewer1 " + (site.root / "keys/reviewer1.pub").read_text())
    (site.root / "signature").write_text(decision["signature"])
    verify = "ssh-keygen -Y verify -f allowed -I reviewer1 -n icelock-decision -s signature".split()
    subprocess.run(verify, cwd=site.root, input="icelock decision 1\n" + "".join(lines), text=True, check=True)
