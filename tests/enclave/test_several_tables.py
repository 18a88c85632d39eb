"""One delivery to two tables, on each kind of catalog."""

import json

import pytest
from sites import COLUMNS, FAULT, rows

APPROVE = ("approve", "I-1", "--key", "reviewer1", "--reason", "fine")
# The table that is referred to sorts last, so that the order of the names would be the wrong one.
TABLES = {"children": "lake.children", "parents": "lake.parents"}


def stage(site):
    site.add_feed("rows", "unused", tables=TABLES)
    for setting in ["table", "partition_by"]:
        del site.settings["feeds"]["rows"][setting]
    children = {
        "name": "children",
        "properties": COLUMNS,
        "relationships": [{"from": "children.id", "to": "parents.id"}],
    }
    contract = {"apiVersion": "v3.1.0", "schema": [children, {"name": "parents", "properties": COLUMNS}]}
    site.metrics = []
    site.configure()
    (site.root / "contract.yaml").write_text(json.dumps(contract))
    site.run("init")

    paths = [site.folder / f"{name}.jsonl" for name in TABLES]
    for path in paths:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows(0)))
    site.run(
        "pack", "--feed", "rows", "--sequence", 1, "--label", "INTERNAL", "--key", "operator", "--out", "inbox", *paths
    )
    (request,) = site.run("ingest")
    return request


def counts(place, catalog):
    return [place.table_in(catalog, name).scan().to_arrow().num_rows for name in TABLES.values()]


def assert_published(site):
    request = site.run("show", "I-1")
    assert (request["state"], [part["table_rows"] for part in request["tables"]]) == ("published", [6, 6])
    assert site.events("published") == {"I-1": 2}
    site.verify()


@pytest.mark.parametrize("applies", [False, True])
def test_the_transactions_route_takes_both_tables_or_neither(rest, place, catalog, applies):
    stage(rest)
    catalog.requests.clear()
    catalog.fail_next_commit(status=409)
    catalog.fail_next_commit(status=503, applies=applies)
    rest.run(*APPROVE, status=0 if applies else FAULT)
    assert counts(place, catalog) == ([6, 6] if applies else [0, 0])
    rest.run("ingest")
    assert all(commit.path.endswith("/transactions/commit") for commit in catalog.commits())
    assert_published(rest)


@pytest.mark.parametrize("is_file_lost", [False, True])
def test_without_that_route_the_referenced_table_comes_first(rest, place, catalog, is_file_lost):
    catalog.has_transactions = False
    catalog.config["endpoints"] = ["GET /v1/{prefix}/namespaces"]
    assert any("one after another" in check["detail"] for check in stage(rest)["checks"])
    catalog.fail_next_commit(status=500, applies=True)
    catalog.fail_next_commit(status=503)
    rest.run(*APPROVE, status=FAULT)
    assert counts(place, catalog) == [0, 6]
    if is_file_lost:
        table = place.table_in(catalog, "lake.children")
        (task,) = table.scan(snapshot_id=table.refs()["staging_I_1"].snapshot_id).plan_files()
        table.io.delete(task.file.file_path)

    # The attempt to reject it is refused, and finishes it.
    rest.fails("reject", "I-1", "--key", "reviewer2", "--reason", "too late")
    assert_published(rest)


def test_postgres_commits_both_tables(site, place):
    place.house(site)
    assert stage(site)["checks"][-1]["detail"] == "2 tables, to be published in one transaction"
    site.run(*APPROVE)
    assert_published(site)


def test_seaweedfs_lists_no_routes_so_no_transaction_is_promised(site, place):
    place.house_with_rest(site)
    assert "which it does not say" in stage(site)["checks"][-1]["detail"]
    site.run(*APPROVE)
    assert_published(site)
