"""Roles, TLS and versions of the database."""

import psycopg
import pytest
from certificates import Authority
from servers import Postgres
from sites import MISCONFIGURED, ROOT, ids, rows

SPILL = "zz-spilled-4471"


def test_the_service_role_does_all_the_work_and_cannot_change_entries(site, place):
    place.house(site).init()
    assert site.doctor()["database role"]["outcome"] == "warned"
    role, password = place.add_role("service")
    grants = ROOT / "deploy/postgres/grants.sql"
    place.postgres.psql("-v", f"service={role}", "-f", grants, database=place.name, role="icelock")
    site.storage.update(database=place.url(role), password_file=site.secret("database", password))
    site.configure()
    assert site.doctor()["database role"]["outcome"] == "passed"
    assert site.doctor(ICELOCK_DATABASE_USER="icelock")["database role"]["outcome"] == "warned"

    site.run("init")
    site.exercise()
    spill = site.publish(rows(12, value=SPILL))["id"]
    assert SPILL.encode() in place.everything()
    site.approve(site.as_auditor("purge", spill)["id"])
    assert site.states()[spill] == "purged"
    site.run("backup", site.folder / "backup")
    site.verify()
    assert ids(place.table()) == list(range(12))
    assert SPILL.encode() not in place.everything()
    place.sql("CHECKPOINT")
    (oid,) = place.sql("SELECT oid FROM pg_database WHERE datname = current_database()")
    files = (place.postgres.folder / "data/base" / oid).iterdir()
    assert [path.name for path in files if SPILL.encode() in path.read_bytes()] == []

    with psycopg.connect(place.url(role), password=password, autocommit=True) as connection:
        for statement in [
            "UPDATE entries SET body = ''",
            "DELETE FROM entries",
            "TRUNCATE entries",
            "DROP TABLE entries",
            "ALTER TABLE entries RENAME TO old",
        ]:
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                connection.execute(statement)


def test_a_role_with_a_password_in_a_schema_of_its_own(site, place):
    role, password = place.add_role("owner")
    place.sql(f"CREATE SCHEMA gate AUTHORIZATION {role}; ALTER ROLE {role} SET search_path = gate, public")
    site.storage["database"] = place.url(role)
    assert "password" in site.configure().fails("init")
    site.environment["PGPASSWORD"] = password
    site.init().exercise()
    assert place.sql("SELECT DISTINCT schemaname FROM pg_stat_user_tables") == ["gate"]
    assert not list(site.root.glob("state/*.db"))


def test_a_database_of_a_newer_version_is_refused(site, place):
    place.house(site).init().publish(rows(0))
    site.pack(rows(6))
    entries = place.sql("SELECT count(*) FROM entries")
    parts = place.sql("SELECT DISTINCT part FROM icelock_versions")
    assert parts
    for part in parts:
        place.sql(f"UPDATE icelock_versions SET version = version + 100 WHERE part = '{part}'")
        for command in ["init", "ingest"]:
            assert "reads up to version" in site.fails(command, status=MISCONFIGURED), part
        place.sql(f"UPDATE icelock_versions SET version = version - 100 WHERE part = '{part}'")
    assert place.sql("SELECT count(*) FROM entries") == entries
    site.run("ingest")
    site.verify()


def test_the_servers_certificate_is_verified(site, authority, tmp_path):
    with Postgres() as postgres:
        postgres.require_tls(authority.server)
        url = f"{postgres.url()}?sslmode=verify-full&sslrootcert="
        site.storage["database"] = f"{url}{Authority(tmp_path / 'another').ca}"
        assert "certificate" in site.configure().fails("init").lower()
        site.storage["database"] = f"{url}{authority.ca}"
        site.init().publish(rows(0))
        site.verify()
