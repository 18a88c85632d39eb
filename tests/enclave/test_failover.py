"""PgBouncer, URLs with several hosts, and standbys."""

import contextlib
import uuid

import pytest
from daemons import PgBouncer, Standby
from servers import Postgres, free_port
from sites import FAULT, MISCONFIGURED, rows

POOLS = {
    "session": {},
    "transaction": {"pool_mode": "transaction"},
    # As if other clients had the session between any two of our transactions.
    "forgetful": {"pool_mode": "transaction", "server_reset_query_always": 1, "server_round_robin": 1},
}


def url(*ports, database="icelock", query=""):
    hosts = ",".join(f"127.0.0.1:{port}" for port in ports)
    return f"postgres://icelock@{hosts}/{database}{query}"


def entries(server):
    return int(server.psql("-c", "SELECT count(*) FROM entries", database="icelock"))


@pytest.fixture
def database(postgres):
    name = f"site_{uuid.uuid4().hex[:12]}"
    postgres.psql("-c", f"CREATE DATABASE {name} OWNER icelock")
    return name


@pytest.fixture
def standby():
    with Postgres() as primary, Standby(primary) as standby:
        yield standby


@pytest.mark.parametrize("pool", POOLS)
def test_all_the_work_goes_through_pgbouncer(site, postgres, database, pool):
    with PgBouncer(postgres, **POOLS[pool]) as pooler:
        site.storage["database"] = url(pooler.port, database=database)
        site.environment["PGPASSWORD"] = pooler.password
        site.init().exercise()
        site.approve(site.as_auditor("purge", "I-2")["id"])
        assert site.states()["I-2"] == "purged"
        assert site.doctor()["database"]["outcome"] != "failed"
        site.verify()


def test_hosts_that_are_down_or_standbys_are_passed_over(site, standby):
    ports = [free_port(), standby.port, standby.primary.port]
    site.storage["database"] = url(*ports, query="?target_session_attrs=read-write")
    site.init().publish(rows(0))
    as_parameters = f"postgres://icelock@/icelock?host={','.join(['127.0.0.1'] * 3)}&port={','.join(map(str, ports))}"
    for first, other in [(6, url(*ports)), (12, as_parameters)]:
        site.storage["database"] = other
        site.configure().publish(rows(first))
    assert set(site.states().values()) == {"published"}
    site.verify()

    site.storage["database"] = url(*ports[:2])
    said = site.configure().fails("list", status=FAULT)
    assert f"{ports[0]}: error" in said and f"{standby.port}: the server is a standby" in said
    site.storage["database"] = url(*ports, query="?target_session_attrs=standby")
    assert "only on the primary" in site.configure().fails("list", status=MISCONFIGURED)


def test_nothing_is_read_from_a_server_that_has_become_a_standby(site, standby):
    site.storage["database"] = standby.primary.url()
    site.init().publish(rows(0))
    standby.switch_over()
    for command in (["list"], ["audit", "verify"]):
        assert "is a standby" in site.fails(*command, status=FAULT)


def test_read_write_passes_over_a_primary_that_was_made_read_only(site, postgres, database):
    site.storage["database"] = url(postgres.port, database=database, query="?target_session_attrs=read-write")
    site.init()
    postgres.psql("-c", f"ALTER DATABASE {database} SET default_transaction_read_only = on")
    assert "read-only" in site.fails("list", status=FAULT)


@pytest.mark.parametrize("is_pooled", [False, True])
def test_a_worker_follows_a_switchover(site, standby, is_pooled):
    """Behind a pooler, the worker's own connection survives while its server becomes a standby."""
    with contextlib.ExitStack() as stack:
        hosts = [standby.primary, standby]
        if is_pooled:
            settings = {"pool_mode": "transaction", "server_login_retry": 1}
            hosts = [stack.enter_context(PgBouncer(host, **settings)) for host in hosts]
            site.environment["PGPASSWORD"] = hosts[0].password
        site.storage["database"] = url(*(host.port for host in hosts))
        # A lease that could not be given back during the switchover has to run out.
        site.settings["workers"] = {"lease": "5s"}
        worker = site.init().serve()
        site.pack(rows(0))
        worker.wait_for_verdicts(1)
        standby.switch_over()
        site.pack(rows(6))
        worker.wait_for(lambda: site.states() == {"I-1": "pending", "I-2": "pending"}, "the second delivery")
        assert entries(standby) > entries(standby.primary)
        site.verify()
