"""After a purge, the spilled value is in no file of the site, however it is decoded."""

import base64
import contextlib
import io
import json
import re
import sqlite3

import pyarrow.parquet as pq
import pytest
from years import Years

SPILL = "zz-spilled-4471"
METRICS = {"name": "m", "table": "lake.rows", "label": "INTERNAL", "disclosure": {"min_units": 3, "unit": "row"}}
METRICS |= {"dimensions": [{"name": "part"}, {"name": "value"}], "metrics": [{"name": "n", "agg": "count"}]}


def decodings(content):
    yield content
    if content.startswith(b"PAR1"):
        yield str(pq.read_table(io.BytesIO(content)).to_pylist()).encode()
    if content.startswith(b"Obj\x01"):
        assert b"avro.codec\x08null" in content or b"avro.codec" not in content, "a manifest that needs decoding"
    for encoded in re.findall(rb'"(UEFSM[A-Za-z0-9+/=]+)"', content):
        yield from decodings(base64.b64decode(encoded))


def having(root, value=SPILL):
    """The kinds of file that have the value."""
    contents = {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}
    found = {path for path, content in contents.items() if any(value.encode() in text for text in decodings(content))}
    for path in root.rglob("ledger.db"):
        with contextlib.closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as ledger:
            bodies = [body.encode() for (body,) in ledger.execute("SELECT body FROM annexes")]
        found |= {path for body in bodies for text in decodings(body) if value.encode() in text}
    return {
        "/".join(path.relative_to(root).parts[:2]) + (path.suffix if "warehouse" in path.parts else "")
        for path in found
    }


def rows(keys, part, value):
    return [{"id": key, "part": part, "value": value} for key in keys]


def test_a_published_spill_is_deleted_wherever_it_has_got_to(site, tmp_path):
    years = Years(site)
    (site.root / "metrics/m.yaml").write_text(json.dumps(METRICS))
    years.publish("append", rows(range(10), "a", "fine"))
    years.hold("before")
    spill = years.publish("append", rows(range(10, 15), "a", SPILL) + rows(range(15, 20), SPILL, "fine"))
    years.hold("court")
    for by, kind in [("value", "parquet"), ("part", "csv")]:
        years.approve(site.ask("n", "--by", by, "--format", kind))
    total = years.approve(site.ask("n"))
    years.approve(site.run("table", "export", "lake.rows", "--to", "far", "--purpose", "p", "--key", "auditor"))
    site.run("table", "maintain", "lake.rows")
    years.publish("upsert", rows([10], "a", "corrected"))
    waiting = [years.send("upsert", rows([11], "a", "corrected")), years.send("append", rows([30], "a", "fine"))]
    export = site.ask("n", "--by", "part,value")
    site.run("backup", tmp_path / "backup")
    everywhere = {"state/ledger.db", "state/vault", "state/warehouse.parquet", "state/warehouse.avro"}
    assert having(site.root) == everywhere | {"outbox/partner", "outbox/far"}

    purge = years.ask("purge", spill["id"])
    assert SPILL not in json.dumps([site.run("show", request["id"]) for request in [spill, *waiting]])
    assert "may have to be purged" in site.run(
        "export", "n", "--to", "partner", "--purpose", "p", "--key", "analyst", status=1
    )
    assert site.decide("approve", purge)["state"] == "pending"
    done = site.decide("approve", purge, "reviewer2")["change"]
    assert (done["releases"], done["backups"]) == (["E-1", "E-2", "E-3", "E-4"], [str(tmp_path / "backup")])
    assert ("court" in done["holds"], done["also_in"]) == (True, ["I-3", "I-4"])
    assert having(site.root) == {"outbox/partner", "outbox/far"}

    assert [row["id"] for row in years.rows()] == [*range(10), 10]
    assert years.rows("court") == years.rows("before") == years.rows()[:10]
    assert [site.run("show", request["id"])["state"] for request in [spill, export]] == ["purged", "withdrawn"]
    assert site.run("show", total["id"])["export"]["result"]["rows"] == [["20"]]
    for request in waiting:
        assert years.approve(site.run("show", request["id"]))["state"] == "published"
    assert "lost rows" not in str(site.ask("n", "--by", "part")["findings"])
    assert site.run("audit", "verify")["verified"]
    site.run("audit", "evidence", spill["id"], "--out", tmp_path / "evidence", "--key", "auditor")
    site.run("verify", tmp_path / "evidence", "--signer", "keys/site.pub")

    assert having(tmp_path / "backup")
    site.run("backup", tmp_path / "backup")
    assert not having(tmp_path / "backup")


@pytest.mark.parametrize("state", ["checking", "quarantined", "pending", "rejected", "retracted", "unsigned"])
def test_a_purge_works_from_any_state(site, state):
    years = Years(site, more='inbox.quiet_time = "0s"' if state == "unsigned" else "")
    years.publish("append", rows([1], "a", "fine"))
    spilled = rows([SPILL if state == "quarantined" else 2], "a", SPILL)
    if state in ("checking", "unsigned"):
        (site.root.parent / "a.jsonl").write_text(json.dumps(spilled[0]))
        (site.root.parent / "b.jsonl").write_text(json.dumps(rows([3], "a", "fine")[0]))
        headers = ["--feed", "append", "--sequence", 2, "--label", "INTERNAL", "--key", "operator", "--out", "inbox"]
        site.run("pack", *headers, "../a.jsonl", "../b.jsonl")
        next((site.root / "inbox").glob("*b.jsonl" if state == "checking" else "*.sig")).unlink()
        site.run("ingest", status=int(state == "unsigned"))
    else:
        request = years.send("append", spilled, status=int(state == "quarantined"))
        if state == "rejected":
            site.run("reject", request["id"], "--key", "reviewer1", "--reason", f"it has {SPILL}")
        elif state == "retracted":
            years.approve(years.ask("retract", years.approve(request)["id"]))
    assert site.run("show", "I-2")["state"] == state.replace("unsigned", "quarantined")
    assert having(site.root)

    assert years.approve(years.ask("purge", "I-2"))["state"] == "published"
    site.run("ingest")
    assert (having(site.root), site.run("show", "I-2")["state"], len(years.rows())) == (set(), "purged", 1)
    assert site.run("audit", "verify")["verified"]
