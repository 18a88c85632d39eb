"""Two sites with the same configuration and deliveries: one asks DataFusion, and the other Trino."""

import copy
import random
import uuid
from datetime import datetime, timedelta

import pytest
import trino
from servers import ACCESS_KEY, REGION, SECRET_KEY
from sites import Site

GRAINS = ["hour", "day", "week", "month", "quarter", "year"]
TYPES = {
    "part": {"logicalType": "string", "required": True},
    "person": {"logicalType": "string"},
    "note": {"logicalType": "string"},
    "small": {"logicalType": "integer", "physicalType": "int"},
    "large": {"logicalType": "integer"},
    "price": {"logicalType": "number", "physicalType": "decimal(9,2)"},
    "rate": {"logicalType": "number", "physicalType": "decimal(5,3)"},
    "single": {"logicalType": "number", "physicalType": "float"},
    "wide": {"logicalType": "number", "physicalType": "double"},
    "flag": {"logicalType": "boolean"},
    "day": {"logicalType": "date"},
    "clock": {"logicalType": "time"},
    "naive": {"logicalType": "timestamp"},
    "moment": {"logicalType": "timestamp", "physicalType": "timestamptz"},
    "token": {"logicalType": "string", "physicalType": "uuid"},
}
# On both sides of the ends of an hour, a day, a week, a month, a quarter and a year.
TIMES = [datetime(2023, 12, 31, 23, 59, 59, 999999), datetime(2024, 1, 1), datetime(2024, 2, 29, 20, 30)]
TIMES += [datetime(2024, 3, 31, 23, 0, 0, 1), datetime(2024, 4, 1, 0, 15), datetime(1969, 12, 31, 23, 30)]
TOKENS = [str(uuid.UUID(int=number)) for number in (1, 2**127 + 0xABC)]
DIMENSIONS = [{"name": name} for name in TYPES if name not in ("person", "price", "large")]
DIMENSIONS += [{"name": f"by_{name}", "expr": name, "grains": GRAINS} for name in ("moment", "naive")]
DIMENSIONS += [
    {"name": "by_day", "expr": "day", "grains": GRAINS[1:]},
    {"name": "size", "expr": "CASE WHEN price < 50 THEN 'cheap' ELSE 'dear' END"},
    {"name": "part_name", "join": "parts", "expr": "note"},
]
SUMMED = ["small", "large", "price", "single", "wide"]
MEASURES = [{"name": f"{agg}_{name}", "agg": agg, "expr": name} for agg in ("sum", "average") for name in SUMMED]
MEASURES += [
    {"name": "n", "agg": "count"},
    {"name": "noted", "agg": "count", "expr": "note"},
    {"name": "flagged", "agg": "count", "filter": "flag"},
    {"name": "flagged_price", "agg": "sum", "expr": "price", "filter": "flag AND small > 0"},
    {"name": "share", "agg": "ratio", "numerator": "flagged", "denominator": "n"},
    {"name": "price_each", "agg": "ratio", "numerator": "sum_price", "denominator": "n"},
    {"name": "people", "agg": "count_distinct", "expr": "person"},
    {"name": "days", "agg": "count_distinct", "expr": "day"},
]


def records(first, count):
    """Seeded. The part `rare` has too few rows, one row dominates `skewed`, and `lonely` has one person."""
    for key in range(first, first + count):
        pick = random.Random(key)
        time = pick.choice(TIMES)
        record = {
            "person": f"p{pick.randrange(60)}",
            "note": pick.choice(["o'hare", "Zürich", "a,b", "back\\slash", "", "UPPER", "upper", "pad "]),
            "small": pick.choice([-2, 1, 7, 2**31 - 1]),
            "large": 2**62 - pick.randrange(1000),
            "price": pick.randrange(-500, 10000) / 100,
            "rate": pick.choice([0.125, -1.5, 10]),
            "single": pick.choice([0.1, -2.5, 1000000.5]),
            "wide": pick.choice([0.1, -2.5, 1e10, 1e-7]),
            "flag": pick.random() < 0.5,
            "day": (time + timedelta(days=pick.randrange(2))).date().isoformat(),
            "clock": time.time().isoformat(),
            "naive": time.isoformat(),
            "moment": time.isoformat() + "Z",
            "token": pick.choice(TOKENS),
        }
        record = {name: value if pick.random() < 0.93 else None for name, value in record.items()}
        part = "rare" if key in (3, 4) else pick.choice(["north", "south", "east", "skewed", "lonely"])
        record |= {"part": "skewed", "price": 999999.99} if key == 5 else {"part": part}
        yield record | {"id": key} | ({"person": "hermit"} if record["part"] == "lonely" else {})


def add_catalog(server, place):
    """As docs/guides/use-servers.md has it. Returns a function that runs a query there."""
    connection = trino.dbapi.connect(server.url, user="analyst", catalog=place.name)
    properties = {
        "iceberg.catalog.type": "jdbc",
        "iceberg.jdbc-catalog.catalog-name": "icelock",
        "iceberg.jdbc-catalog.driver-class": "org.postgresql.Driver",
        "iceberg.jdbc-catalog.connection-url": f"jdbc:postgresql://127.0.0.1:{place.postgres.port}/{place.name}",
        "iceberg.jdbc-catalog.connection-user": "icelock",
        "iceberg.jdbc-catalog.default-warehouse-dir": f"s3://icelock/{place.name}/warehouse",
        "fs.hadoop.enabled": "false",
        "fs.native-s3.enabled": "true",
        "s3.endpoint": place.seaweed.endpoint,
        "s3.region": REGION,
        "s3.path-style-access": "true",
        "s3.aws-access-key": ACCESS_KEY,
        "s3.aws-secret-key": SECRET_KEY,
    }

    def query(statement):
        return connection.cursor().execute(statement).fetchall()

    listed = ", ".join(f"\"{key}\" = '{value}'" for key, value in properties.items())
    query(f"CREATE CATALOG {place.name} USING iceberg WITH ({listed})")
    return query


class Twins:
    def __init__(self, folder, server, place, quality=()):
        self.sites = self.local, self.remote = Site(folder / "datafusion"), Site(folder / "trino")
        self.query = add_catalog(server, place)
        place.house(self.remote).storage["trino"] = {"url": server.url, "catalog": place.name, "user": "icelock"}
        columns = [{"name": "id", "logicalType": "integer", "primaryKey": True}]
        columns += [{"name": name, "id": name} | kind for name, kind in TYPES.items()]
        file = {
            "name": "rows",
            "table": "lake.rows",
            "label": "INTERNAL",
            "disclosure": {"min_units": 3, "unit": "row"},
        }
        file |= {"joins": [{"name": "parts", "table": "lake.parts", "on": {"part": "part"}}]}
        file |= {"dimensions": DIMENSIONS, "metrics": MEASURES}
        by_person = file | {"name": "persons", "disclosure": {"min_units": 3, "unit": "person"}}
        for site in self.sites:
            site.contract = copy.deepcopy({"name": "rows", "properties": columns, "quality": list(quality)})
            site.metrics = copy.deepcopy([file, by_person])
            site.add_feed("corrections", "lake.rows", mode="upsert")
            site.add_feed("parts", "lake.parts")
            site.init()

    def publish(self, rows, feed="rows"):
        rows = list(rows)
        for site in self.sites:
            site.publish(rows, feed)

    def publish_parts(self):
        names = {"north": "Cold", "south": "Warm", "skewed": "Warm", "rare": None}
        rows = [{"id": key, "part": part, "note": name} for key, (part, name) in enumerate(names.items())]
        self.publish([dict.fromkeys(TYPES) | row for row in rows], "parts")

    def compare(self, metrics, *options, file="rows", release=False):
        """Requires the same cells and the same withheld ones, and returns DataFusion's export."""
        requests = [site.export(*(f"{file}.{name}" for name in metrics.split()), *options) for site in self.sites]
        for site, request in zip(self.sites, requests, strict=True):
            if release:
                site.approve(request["id"])
            elif request["state"] == "pending":
                site.run("withdraw", request["id"], "--key", "analyst")
        local, remote = (request["export"] for request in requests)
        assert [request["state"] for request in requests] == ["pending"] * 2
        for part in ("result", "withheld"):
            assert remote[part] == tolerant(local[part]), f"{part}:\n{remote[part]}\nis not\n{local[part]}"
        return local


def tolerant(table):
    """Floats are added in no fixed order, so their sums may differ in the last digits. All else is exact."""
    if not table:
        return table
    inexact = [name.endswith(("_single", "_wide")) for name in table["columns"]]
    rows = [
        [Near(cell) if is_inexact and cell else cell for cell, is_inexact in zip(row, inexact, strict=True)]
        for row in table["rows"]
    ]
    return table | {"rows": rows}


class Near(str):
    def __eq__(self, other):
        return other is not None and float(other) == pytest.approx(float(self), rel=1e-12)

    __hash__ = str.__hash__
