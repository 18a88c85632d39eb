"""The mock catalog, where it behaves as Lakekeeper's source says."""

from rest_access import Signing
from servers import BUCKET
from sites import COLUMNS, ids, rows

SPILL = "zz-spilled-4471"


def sign_without_listing(site, front, catalog):
    catalog.delegation = Signing(front)
    catalog.delegation.signs_listings = False
    site.storage["catalog"]["access"] = Signing.mechanism


def test_the_sites_own_credentials_list_where_the_signer_will_not(rest, place, front, catalog):
    sign_without_listing(rest, front, catalog)
    rest.environment |= front.issue(f"{place.name}/vault", may_list=f"{place.name}/tables/").environment()
    rest.init().exercise()
    spill = rest.publish(rows(12, value=SPILL))["id"]
    rest.approve(rest.as_auditor("purge", spill)["id"])
    assert SPILL.encode() not in place.everything()
    assert ids(place.table_in(catalog)) == list(range(12))
    assert rest.doctor()["warehouse"]["outcome"] == "passed"
    rest.run("backup", rest.folder / "backup")


def test_doctor_names_the_right_that_is_lacking_where_no_one_may_list(rest, place, front, catalog):
    sign_without_listing(rest, front, catalog)
    rest.environment |= front.issue(f"{place.name}/vault").environment()
    rest.init().publish(rows(0))
    warehouse = rest.doctor(status=1)["warehouse"]
    assert warehouse["outcome"] == "failed" and "s3:ListBucket" in warehouse["hint"]


def test_a_corrected_contract_replaces_an_empty_table_despite_soft_deletion(rest, place, catalog):
    catalog.state.deletes_softly = True
    rest.storage["warehouse"] = f"s3://{BUCKET}/{place.name}/warehouse"
    rest.init()
    for kind in ["boolean", "date"]:
        rest.contract = {"name": "rows", "properties": [*COLUMNS[:2], {"name": "value", "logicalType": kind}]}
        rest.configure().pack(rows(0))
        rest.fails("ingest")
    rest.contract = {"name": "rows", "properties": COLUMNS}
    rest.configure().publish(rows(0))
    assert len(catalog.state.soft_deleted) == 2
    table = place.table_in(catalog)
    assert table.location().startswith(rest.storage["warehouse"]) and ids(table) == list(range(6))
    rest.run("table", "maintain", "--keep", "0s")
    rest.run("backup", rest.folder / "backup")
    rest.verify()
