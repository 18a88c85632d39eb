"""TPC-H's lineitem as a feed: its files, its contract, 1,000 scan rules, and a site that takes it."""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

DECIMAL = "decimal(15,2)"
COLUMNS = dict.fromkeys(["l_orderkey", "l_partkey", "l_suppkey"], "bigint") | {"l_linenumber": "int"}
COLUMNS |= dict.fromkeys(["l_quantity", "l_extendedprice", "l_discount", "l_tax"], DECIMAL)
COLUMNS |= dict.fromkeys(["l_returnflag", "l_linestatus"], "varchar")
COLUMNS |= dict.fromkeys(["l_shipdate", "l_commitdate", "l_receiptdate"], "date")
COLUMNS |= dict.fromkeys(["l_shipinstruct", "l_shipmode", "l_comment"], "varchar")
KEY = ["l_orderkey", "l_linenumber"]
RANGES = {"l_quantity": (1, 50), "l_discount": (0, 1)}
PATTERNS = {"l_shipmode": "^[A-Z ]+$"}
SETTINGS = """name = "bench"
labels.levels = ["PUBLIC", "INTERNAL", "CONFIDENTIAL", "RESTRICTED"]
people.operator = { key = "operator.pub", roles = ["operator"], clearance = "INTERNAL" }
people.reviewer = { key = "reviewer.pub", roles = ["reviewer"], clearance = "INTERNAL" }
people.analyst = { key = "analyst.pub", roles = ["analyst"], clearance = "INTERNAL" }
people.reader = { key = "reader.pub", roles = ["reader"], clearance = "INTERNAL" }
destinations.partner = { path = "outbox/partner", label = "INTERNAL", approvals = 1 }
review.policy_changes = false
limits.file_size = "16GiB"
feeds.other = { contract = "contract.yaml", table = "tpch.other", label = "INTERNAL", signers = ["operator"] }
[feeds.lineitem]
contract = "contract.yaml"
table = "tpch.lineitem"
label = "INTERNAL"
signers = ["operator"]
"""


def generate(folder: Path, scale: float) -> Path:
    path = folder / f"scale-{scale}/lineitem.csv"
    if not path.exists():
        generator = Path(sys.executable).with_name("tpchgen-cli")
        command = f"csv -s {scale} --tables lineitem --output-dir".split()
        subprocess.run([generator, *command, path.parent], check=True, capture_output=True)
    return path


def markers() -> str:
    """As a site's own list is: texts that begin alike, which a scanner passes over quickly."""
    return "".join(f'rule r{n} {{ strings: $a = "MARKER_{n:04}_OF_A_LIST" condition: $a }}\n' for n in range(1000))


def signatures(count: int = 1000) -> str:
    """As malware signatures are: text, wide text, bytes with gaps, and now and then an expression."""
    chance = random.Random(1)

    def word() -> str:
        return "".join(chance.choices("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_", k=14))

    def rule(number: int) -> str:
        third = f"/{word()}[0-9]{{2,6}}/" if number % 10 == 0 else f'"{word()}" wide ascii'
        code = f"{{ {chance.randbytes(6).hex(' ')} ?? {chance.randbytes(4).hex(' ')} }}"
        return f'rule r{number} {{ strings: $a = "{word()}" $b = {code} $c = {third} condition: any of them }}\n'

    return "".join(map(rule, range(count)))


def contract(has_key: bool) -> dict[str, Any]:
    def column(name: str, kind: str) -> dict[str, Any]:
        logical = {DECIMAL: "number", "varchar": "string", "date": "date"}.get(kind, "integer")
        options: dict[str, Any] = dict(zip(["minimum", "maximum"], RANGES.get(name, ()), strict=False))
        options |= {"pattern": PATTERNS[name]} if name in PATTERNS else {}
        declared = {"name": name, "logicalType": logical, "physicalType": kind, "required": True}
        return declared | {"logicalTypeOptions": options, "primaryKey": has_key and name in KEY}

    columns = [column(name, kind) for name, kind in COLUMNS.items()]
    return {"apiVersion": "v3.1.0", "schema": [{"name": "lineitem", "properties": columns}]}


class Site:
    def __init__(self, binary: Path, root: Path, rules: str, terms: dict[str, Any], settings: str = "") -> None:
        """`terms` is the contract, and `settings` go on from the section of the feed `lineitem`."""
        shutil.rmtree(root, ignore_errors=True)
        (root / "rules").mkdir(parents=True)
        self.binary, self.root, self.sequences = binary, root, {"lineitem": 0, "other": 0}
        (root / "icelock.toml").write_text(f"{SETTINGS}{settings}\n")
        (root / "contract.yaml").write_text(json.dumps(terms))
        (root / "metrics").mkdir()
        (root / "rules/bench.yar").write_text(rules)
        for line in ["keygen operator", "keygen reviewer", "keygen analyst", "keygen reader", "init"]:
            self.run(line)

    def run(self, line: str) -> Any:
        ran = subprocess.run([self.binary, *line.split(), "--json"], cwd=self.root, capture_output=True, text=True)
        if ran.returncode:
            sys.exit(f"icelock {line}: {ran.stderr}")
        return json.loads(ran.stdout or "null")

    def pack(self, data: Path, feed: str = "lineitem", out: str = "inbox") -> None:
        self.sequences[feed] += 1
        self.run(
            f"pack --feed {feed} --sequence {self.sequences[feed]} --label INTERNAL --key operator --out {out} {data}"
        )

    def trust_gnupg(self, public_key: bytes, secret_key: bytes) -> None:
        """Lets a partner send `lineitem` without a manifest, signed with this key and encrypted to it."""
        (self.root / "partner.gpg").write_bytes(public_key)
        (self.root / "secret.gpg").write_bytes(secret_key)
        path = self.root / "icelock.toml"
        before, _, after = path.read_text().rpartition('signers = ["operator"]')
        partner = 'people.partner = { key = "partner.gpg", roles = ["operator"], clearance = "INTERNAL" }'
        feed = 'signers = ["partner"]\ndefault_label = "INTERNAL"'
        path.write_text(f'decryption.keys = ["secret.gpg"]\n{partner}\n{before}{feed}{after}')
        self.run("init")

    def data_files(self) -> list[Path]:
        return list(self.root.glob("state/warehouse/tpch/lineitem/data/*/*.parquet"))
