"""Columns and partitioning change, and other engines still read every row."""

from datetime import UTC, datetime, timedelta

from pyiceberg.expressions import EqualTo
from years import COLUMNS, Years


def files(site):
    return sorted(task.file.file_path for task in site.table().scan().plan_files())


def test_each_kind_of_change_keeps_field_ids_and_rewrites_nothing(site):
    inner = [{"name": "city", "logicalType": "string", "required": True}]
    inner += [{"name": "zip", "logicalType": "integer", "physicalType": "int"}]
    columns = COLUMNS + [
        {"name": "price", "logicalType": "number", "physicalType": "decimal(5,2)", "required": True},
        {"name": "old", "logicalType": "string"},
        {"name": "homes", "logicalType": "array", "items": {"logicalType": "object", "properties": inner}},
    ]
    years = Years(site, columns)
    first = {"id": 1, "part": "a", "value": "v", "price": 1.25, "old": "o", "homes": [{"city": "Ayr", "zip": 7}]}
    years.publish("append", [first])
    waiting = years.send("append", [first | {"id": 2, "part": "b"}])
    before, ids = files(site), {field.name: field.field_id for field in site.table().schema().fields}

    key, _, value, price, _, homes = years.columns
    key["physicalType"], value["name"] = "bigint", "worth"
    price |= {"physicalType": "decimal(9,2)", "required": False}
    city, code = homes["items"]["properties"]
    city |= {"name": "town", "id": "city"}
    code["physicalType"] = "bigint"
    homes["items"]["properties"].insert(0, {"name": "floor", "logicalType": "integer"})
    years.columns[4] = {"name": "tags", "logicalType": "array", "required": True, "items": {"logicalType": "string"}}
    years.partition_by = ["bucket(4, id)"]
    years.configure()
    new = {"id": 2**40, "part": "c", "worth": "w", "tags": ["t"], "homes": [{"floor": 3, "town": "Ely", "zip": 2**33}]}
    assert years.send("append", [new]) is None
    assert "waiting for C-1" in site.run("show", "I-3")["blocked_on"]
    change = years.alter()["change"]
    assert {point["text"]: point["breaks"] for point in change["points"]} == {
        "drop old": True,
        "widen id from int to long": True,
        "rename value to worth": True,
        "make price optional": True,
        "widen price from decimal(5,2) to decimal(9,2)": True,
        "add tags (list<string>), null in the rows that are there": False,
        "add homes.element.floor (long), null in the rows that are there": False,
        "rename homes.element.city to homes.element.town": True,
        "widen homes.element.zip from int to long": True,
        "partition new files by bucket[4](id), not by part": False,
    }
    now = {field.name: field.field_id for field in site.table().schema().fields}
    assert (files(site), now.pop("worth"), now.pop("tags") > max(ids.values())) == (before, ids["value"], True)
    assert now == {name: ids[name] for name in now}

    assert years.approve(waiting)["state"] == "published"
    years.approve(site.run("ingest")[0])
    rows = years.rows()
    assert [(row["id"], row["worth"], row["tags"] or None) for row in rows] == [
        (1, "v", None),
        (2, "v", None),
        (2**40, "w", ["t"]),
    ]
    assert rows[0]["homes"] == [{"floor": None, "town": "Ayr", "zip": 7}]

    # Rows from before the change are compared, and written again, under today's columns.
    again = {"id": 1, "part": "a", "worth": "v", "price": 1.25, "tags": [], "homes": [{"town": "Ayr", "zip": 7}]}
    assert years.publish("upsert", [again, new])["effect"]["unchanged"] == 1
    years.publish("append", [new | {"id": key} for key in range(3, 12)])
    rows = years.rows()
    assert years.maintain()["merged_manifests"] > 0
    assert years.rows() == rows
    assert [site.table().scan(EqualTo("id", row["id"])).to_arrow().num_rows for row in rows] == [1] * len(rows)
    assert site.run("audit", "verify")["verified"]


def test_a_table_returns_to_an_earlier_spec_and_schema(site):
    years = Years(site)
    years.publish("append", [{"id": 0, "part": "a"}])
    steps = [
        (["bucket(4, id)", "part"], "worth", (1, [1001, 1000], 1)),
        (["part"], "value", (0, [1000], 0)),
    ]
    for key, (partition_by, name, expected) in enumerate(steps, start=1):
        years.partition_by = partition_by
        years.columns[2]["name"] = name
        years.alter()
        years.publish("append", [{"id": key, "part": "a"}])
        spec = site.table().spec()
        assert (spec.spec_id, [field.field_id for field in spec.fields], site.table().schema().schema_id) == expected
    assert [row["id"] for row in years.rows()] == [0, 1, 2]


def test_rows_without_a_key_are_paired_off_one_by_one(site):
    entry = {"key": {"logicalType": "string"}, "value": {"logicalType": "integer"}}
    columns = [
        {"name": "id", "logicalType": "integer"},
        COLUMNS[1],
        {"name": "counts", "logicalType": "map", "map": entry},
    ]
    years = Years(site, columns)
    a, b = ({"id": 1, "part": "a", "counts": {"k": count}} for count in (1, 2))
    years.publish("replace", [a, a, a, b])
    effect = years.publish("replace", [b, a, b, a])["effect"]
    assert [effect[what] for what in ("added", "changed", "removed", "unchanged")] == [1, 0, 1, 3]
    assert [(row["_delivery"], row["counts"]) for row in years.rows()] == [
        *[("I-1", [("k", count)]) for count in (1, 1, 2)],
        ("I-2", [("k", 2)]),
    ]


def test_other_tools_can_read_labels_descriptions_and_holds(site):
    years = Years(site)
    years.publish("append", [{"id": 4, "part": "a"}, {"id": 9, "part": "b"}])
    years.columns[2] |= {"description": "What it is worth.", "classification": "restricted"}
    years.configure()
    site.run("ingest")
    years.hold("court")
    table = site.table()
    assert site.run("list", "--kind", "change") == []
    assert table.schema().find_field("value").doc == "What it is worth. [classification: RESTRICTED]"
    wanted = {
        "label": "INTERNAL",
        "highest-label": "RESTRICTED",
        "layer": "bronze",
        "classification.value": "RESTRICTED",
    }
    wanted |= {"watermark.column": "id", "watermark.low": "4", "watermark.high": "9", "contract.id": "rows"}
    assert {name: table.properties[f"icelock.{name}"] for name in wanted} == wanted
    tag = table.refs()["court"]
    end = datetime.fromtimestamp((table.snapshot_by_id(tag.snapshot_id).timestamp_ms + tag.max_ref_age_ms) / 1000, UTC)
    assert abs(end - datetime.now(UTC) - timedelta(days=7 * 365.25 + 0.125)) < timedelta(hours=3, minutes=10)
