"""The folders that Spark writes are read back as the rows that it had."""

import json
import os
import subprocess

import pytest

NOTES = ["plain", 'pipe 3" long', '"', "C:\\new", 'a,b\\"c\\', "two\nlines", "#first", "", None, "Zoë 😀", "\\N"]
REGIONS = ["north", "a/b=c, d%", None]
DAYS = ["0001-01-01", "1500-01-01", "1582-10-04", "1582-10-15", "2024-02-29"]
ROWS = [
    {"id": str(n), "note": note, "day": DAYS[n % len(DAYS)], "region": REGIONS[n % len(REGIONS)]}
    for n, note in enumerate(NOTES)
]
KINDS = {"id": "bigint", "note": "string", "day": "date", "region": "string"}


def read_back(folder, settings):
    properties = [{"name": name, "physicalType": kind} for name, kind in KINDS.items()]
    custom = [{"property": name, "value": value} for name, value in settings.items()]
    contract = {"apiVersion": "v3.1.0", "customProperties": custom, "schema": [{"name": "t", "properties": properties}]}
    (folder / "contract.yaml").write_text(json.dumps(contract))
    command = [os.environ["ICELOCK_BINARY"], "check", "--rows", "--contract", "contract.yaml", "out"]
    ran = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8", check=False)
    assert ran.returncode == 0, ran.stderr
    return sorted(map(json.loads, ran.stdout.splitlines()), key=lambda row: int(row["id"]))


@pytest.mark.parametrize(
    ("form", "options", "settings"),
    [
        ("csv", {}, {"dialect": "spark"}),
        ("csv", {"header": True, "compression": "gzip"}, {"dialect": "spark"}),
        ("csv", {"header": True, "escape": '"'}, {}),
        ("json", {}, {}),
        ("parquet", {}, {}),
    ],
)
@pytest.mark.parametrize("calendar", ["CORRECTED", "LEGACY"])
def test_a_partitioned_folder(spark, tmp_path, form, options, settings, calendar):
    spark.conf.set("spark.sql.parquet.datetimeRebaseModeInWrite", calendar)
    texts = spark.createDataFrame([tuple(row.values()) for row in ROWS], ", ".join(f"{name} string" for name in KINDS))
    frame = texts.selectExpr(*(f"CAST({name} AS {kind}) AS {name}" for name, kind in KINDS.items()))
    frame.repartition(2).write.partitionBy("region").format(form).options(**options).save(str(tmp_path / "out"))
    assert read_back(tmp_path, settings) == ROWS
