"""Trino reads our tables as they are, and gives what DataFusion gives."""

import pytest
from places import Place
from sites import FAULT, rows
from twins import GRAINS, SUMMED, TOKENS, Twins, add_catalog, records
from web import Mock, Reply

pytestmark = pytest.mark.trino


@pytest.fixture(scope="module")
def twins(tmp_path_factory, server, postgres, seaweed):
    """Each export is withdrawn again, so the tests do not bear on each other."""
    twins = Twins(tmp_path_factory.mktemp("twins"), server, Place(postgres, seaweed))
    twins.publish_parts()
    twins.publish(records(0, 400))
    return twins


def test_an_analysts_trino_reads_main_a_branch_and_a_hold(site, place, server):
    place.house(site).init().publish(rows(0))
    site.as_auditor("table", "hold", "lake.rows", "--name", "inquiry", "--for", "7y")
    site.publish(rows(6))
    site.stage(rows(12))
    query = add_catalog(server, place)
    for version, count in [("", 12), ("FOR VERSION AS OF 'staging_I_3'", 18), ("FOR VERSION AS OF 'inquiry'", 6)]:
        read = query(f"SELECT id, part, value FROM lake.rows {version} ORDER BY id")
        assert read == [list(row.values()) for row in rows(0, count)]
    site.verify()


def test_the_queries_do_run_in_trino(twins):
    def asked():
        return twins.query("SELECT query_id, query FROM system.runtime.queries WHERE user = 'icelock'")

    before = asked()
    snapshot = twins.remote.export("rows.n")["snapshot"]
    assert any(f"FOR VERSION AS OF {snapshot}" in query[1] for query in asked() if query not in before)
    twins.remote.run("withdraw", twins.remote.run("list", "--limit", 1)[0]["id"], "--key", "analyst")
    twins.remote.doctor()


@pytest.mark.parametrize(
    "metrics",
    ["n noted flagged share", "people days", "flagged_price price_each sum_price n"]
    + [f"sum_{name} average_{name}" for name in SUMMED],
)
def test_each_aggregate(twins, metrics):
    export = twins.compare(metrics, "--by", "part")
    assert export["result"]["rows"] and export["withheld"]["rows"]


@pytest.mark.parametrize(
    "dimensions",
    ["note", "small,rate", "single,wide", "flag,token", "day", "clock", "naive,moment", "size,part_name"]
    + [f"by_moment.{grain},by_naive.{grain}" for grain in GRAINS]
    + [f"by_day.{grain}" for grain in GRAINS[1:]],
)
def test_each_dimension(twins, dimensions):
    assert len(twins.compare("n", "--by", dimensions)["result"]["rows"]) > 1


@pytest.mark.parametrize(
    "condition",
    [
        "note=o'hare,Zürich,a\\,b,back\\slash",
        "note!=upper",
        "note>=Zz",
        "small<=1",
        "small=2147483647",
        "rate=0.125,10",
        "single=0.1",
        "wide=0.1,1e-7",
        "wide>=0",
        "flag=true",
        "day>=2024-02-29",
        "clock>=23:00:00.000001",
        "naive=2023-12-31T23:59:59.999999",
        "moment<=2024-01-01T05:30:00+05:30",
        "by_moment.month=2024-01-01",
        f"token={TOKENS[1]}",
        "part_name!=Warm",
    ],
)
def test_each_filter(twins, condition):
    assert 0 < int(twins.compare("n", "--where", condition)["result"]["rows"][0][0]) < 400


def test_totals(twins):
    assert ["(all)", "(all)"] in [
        row[:2] for row in twins.compare("n sum_price", "--by", "part,flag", "--totals")["result"]["rows"]
    ]


def test_units_and_dominance(twins):
    def withheld(metrics, file):
        return {row[0] for row in twins.compare(metrics, "--by", "part", file=file)["withheld"]["rows"]}

    assert withheld("n", "rows") == {"rare"}
    assert withheld("n", "persons") == {"rare", "lonely"}
    assert withheld("sum_price", "rows") == {"rare", "skewed"}
    assert withheld("sum_price average_price people", "persons") >= {"rare", "lonely", "skewed"}


def test_the_memory_spans_deliveries_corrections_compaction_and_a_rename(tmp_path, server, place):
    twins = Twins(tmp_path, server, place)
    question = ("n sum_price", "--by", "part")
    twins.publish_parts()
    twins.publish(records(0, 200))
    first = twins.compare(*question, release=True)
    for site in twins.sites:
        site.as_auditor("table", "hold", "lake.rows", "--name", "early", "--for", "7y")
        site.as_auditor("table", "hold", "lake.parts", "--name", "early", "--for", "7y")

    # So few rows that the change in some parts would give them away.
    twins.publish(records(200, 9))
    second = twins.compare(*question, release=True)
    assert len(second["withheld"]["rows"]) > len(first["withheld"]["rows"])
    twins.publish([record | {"price": 1} for record in records(10, 2)], "corrections")
    twins.compare(*question, release=True)
    twins.publish(records(300, 150))
    for site in twins.sites:
        site.run("table", "maintain", "--keep", "0s")
    twins.compare(*question, "--totals", release=True)
    twins.compare("n sum_price", "--by", "part_name,flag", file="persons", release=True)

    for site in twins.sites:
        next(column for column in site.contract["properties"] if column["name"] == "price")["name"] = "cost"
        for definition in (item for file in site.metrics for item in file["dimensions"] + file["metrics"]):
            if "expr" in definition:
                definition["expr"] = definition["expr"].replace("price", "cost")
        site.configure().run("ingest")
        for change in site.run("list", "--kind", "change", "--state", "pending"):
            site.approve(change["id"])
    assert twins.compare(*question, "--as-of", "early")["result"] == first["result"]
    twins.compare("sum_price", "--by", "size")
    twins.remote.verify()


def rule(name, query, **bound):
    return {"id": name, "type": "sql", "query": query, **bound}


def test_sql_rules_pass_and_fail_alike(tmp_path, server, place):
    quality = [
        rule("delivered", "SELECT count(*) FROM {object}", mustBeLessThan=30),
        rule("whole", "SELECT count(*) FROM {table}", mustBeLessThan=50),
        rule("named", "WITH dear AS (SELECT * FROM rows WHERE price > 1000) SELECT count(*) FROM dear", mustBe=0),
        rule("both", "SELECT count(*) FROM {object} o JOIN {table} t ON o.id = t.id", mustBeGreaterThan=0),
        rule("truth", "SELECT max(price) < 1000 FROM {object}", mustBe=1),
    ]
    twins = Twins(tmp_path, server, place, quality)
    deliveries = [(10, 20, []), (100, 30, ["delivered", "whole"]), (0, 8, ["named", "truth"]), (200, 20, [])]
    for first, count, broken in [*deliveries, (300, 20, ["whole"])]:
        outcomes = []
        for site in twins.sites:
            site.pack(records(first, count))
            (request,) = site.run("ingest", status=1 if broken else 0)
            checks = [check for check in request["checks"] if check["check"] == "quality"]
            outcomes.append((request["state"], checks, request["findings"]))
            if not broken:
                site.approve(request["id"])
        assert outcomes[1] == outcomes[0]
        failed = [check["detail"].split(":")[0] for check in checks if check["outcome"] == "failed"]
        assert sorted(failed) == broken
    assert list(place.table().refs()) == ["main"]
    assert twins.query("SELECT count(*) FROM lake.rows") == [[40]]
    twins.remote.verify()


@pytest.mark.parametrize("other", ["lake.other", "{catalog}.lake.other", "system.runtime.nodes"])
def test_a_rule_cannot_read_a_table_above_its_feed(site, place, server, other):
    site.add_feed("other", "lake.other", label="RESTRICTED")
    query = add_catalog(server, place)
    place.house(site).storage["trino"] = {"url": server.url, "catalog": place.name, "user": place.name}
    site.init().publish(rows(0), "other")
    other = other.format(catalog=place.name)
    assert query(f"SELECT count(*) > 0 FROM {other}") == [[True]]
    text = f"SELECT count(*) FROM {{object}} WHERE EXISTS (SELECT 1 FROM {other})"
    site.contract = site.contract | {"quality": [rule("nosy", text, mustBeGreaterThan=0)]}
    site.configure().pack(rows(0))
    assert other.split(".")[-1] in site.fails("ingest", status=(1, 2))
    assert place.sql("SELECT id FROM requests") == ["I-1"]
    asked = query(f"SELECT query FROM system.runtime.queries WHERE user = '{place.name}'")
    assert not any("EXISTS" in text for (text,) in asked)


def test_without_trino_a_delivery_waits_and_is_not_quarantined(site, place, server):
    add_catalog(server, place)
    site.contract = site.contract | {"quality": [rule("some", "SELECT count(*) FROM {object}", mustBeGreaterThan=0)]}
    place.house(site).storage["trino"] = {"url": server.url, "catalog": place.name, "user": "icelock"}
    site.init().pack(rows(0))
    with Mock() as broken:
        broken.answer = lambda _: Reply(500)
        site.storage["trino"]["url"] = broken.url
        site.configure().fails("ingest", status=FAULT)
    site.storage["trino"]["url"] = server.url
    site.configure().run("ingest")
    assert site.states() == {"I-1": "pending"}
