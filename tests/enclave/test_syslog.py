"""What real rsyslog makes of the ledger."""

import contextlib
import hashlib
import json
import sqlite3

import pytest
from daemons import Rsyslog
from servers import wait_for

LOG_AUDIT = "13"


def joined(texts):
    """The lines, put together as the manual says."""
    lines, parts = [], {}
    for text in texts:
        message = json.loads(text)
        if "part" not in message:
            lines.append(text)
            continue
        known = parts.setdefault(message["digest"], {})
        known[message["part"]] = message["text"]
        if len(known) == message["parts"]:
            lines.append("".join(known[number] for number in sorted(known)))
            assert message["digest"] == f"sha256:{hashlib.sha256(lines[-1].encode()).hexdigest()}"
    return lines


@pytest.mark.parametrize("transport", ["tcp", "udp", "unix", "tls-relay"])
def test_every_entry_arrives_whole(site, authority, transport):
    with Rsyslog(authority) as rsyslog:
        site.settings["monitoring"] = {"syslog": rsyslog.addresses[transport]}
        # The entry of a staging names a file for each partition.
        site.init().stage([{"id": key, "part": f"part {key}", "value": "v"} for key in range(80)])
        wait_for(lambda: any("checkpoint" in message["text"] for message in rsyslog.messages()), "a checkpoint", 30)
        rsyslog.stop()
        messages = rsyslog.messages()
    with contextlib.closing(sqlite3.connect(site.root / "state/ledger.db")) as ledger:
        entries = [body for (body,) in ledger.execute("SELECT body FROM entries")]
    assert max(map(len, entries)) > 11_000
    assert {(message["program"], message["facility"]) for message in messages} == {("icelock", LOG_AUDIT)}
    # After the C library's header, rsyslog keeps the space as a part of the text.
    lines = joined(message["text"].removeprefix(" ") for message in messages)
    assert sorted(line for line in lines if not line.startswith('{"checkpoint"')) == sorted(entries)
