"""Whatever becomes of a commit to a REST catalog, each delivery is staged once and published once."""

import pytest
from sites import FAULT, ids, rows

APPROVE = ("approve", "I-2", "--key", "reviewer1", "--reason", "fine")
STEPS = [(("ingest",), "checking", "pending"), (APPROVE, "approved", "published")]


@pytest.fixture
def site_with_a_delivery(rest):
    """One is published, and the next lies in the inbox."""
    rest.storage["catalog"]["timeout"] = "2s"
    rest.init().publish(rows(0))
    rest.pack(rows(6))
    return rest


def assert_published_once(site, place, catalog):
    assert site.events("staged") == site.events("published") == {"I-1": 1, "I-2": 1}
    table = place.table_in(catalog)
    assert (ids(table), list(table.refs())) == (list(range(12)), ["main"])
    site.verify()


def test_each_commit_asserts_what_it_was_built_on(rest, catalog):
    rest.init().exercise()
    for commit in (request.json() for request in catalog.commits()):
        asserted = {requirement["type"] for requirement in commit["requirements"]}
        assert {"assert-table-uuid", "assert-current-schema-id", "assert-default-spec-id"} <= asserted
        moved = {update["ref-name"] for update in commit["updates"] if "ref-name" in update}
        assert moved <= {requirement.get("ref") for requirement in commit["requirements"]}


def test_after_a_conflict_it_is_rebuilt(site_with_a_delivery, place, catalog):
    site = site_with_a_delivery
    for command, _, done in STEPS:
        conflicts = [catalog.fail_next_commit(status=409) for _ in range(2)]
        site.run(*command)
        assert all(conflict.commit for conflict in conflicts)
        assert site.states()["I-2"] == done
    assert_published_once(site, place, catalog)


@pytest.mark.parametrize("status", [500, None], ids=["500", "hang"])
def test_a_commit_that_was_applied_is_found(site_with_a_delivery, place, catalog, status):
    site = site_with_a_delivery
    for command, _, done in STEPS:
        catalog.requests.clear()
        catalog.fail_next_commit(status=status, applies=True)
        site.run(*command)
        assert (site.states()["I-2"], len(catalog.commits())) == (done, 1)
    assert_published_once(site, place, catalog)


@pytest.mark.parametrize("status", [502, 503, 504, None], ids=["502", "503", "504", "hang"])
def test_a_commit_that_is_not_there_waits_and_says_so(site_with_a_delivery, place, catalog, status):
    site = site_with_a_delivery
    for command, waiting, done in STEPS:
        catalog.requests.clear()
        fault = catalog.fail_next_commit(status=status)
        site.fails(*command, status=FAULT)
        request = site.run("show", "I-2")
        assert (request["state"], len(catalog.commits())) == (waiting, 1)
        assert request["blocked_on"]
        site.run("ingest")
        assert site.states()["I-2"] == done
        assert fault.apply_late() in (400, 409)
    assert_published_once(site, place, catalog)


def test_a_commit_that_is_applied_after_its_sender_gave_up(site_with_a_delivery, place, catalog):
    site = site_with_a_delivery
    for command, _, done in STEPS:
        fault = catalog.fail_next_commit(status=504)
        site.fails(*command, status=FAULT)
        assert fault.apply_late() == 200
        # Its files must not have been cleared away meanwhile.
        table = place.table_in(catalog)
        assert max(len(ids(table, ref)) for ref in table.refs()) == 12
        site.run("ingest")
        assert site.states()["I-2"] == done
    assert_published_once(site, place, catalog)
