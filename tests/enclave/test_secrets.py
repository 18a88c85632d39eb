"""Secrets come from files or the environment, and show nowhere."""

from urllib.parse import quote, quote_plus

import pytest
from rest_access import OAuth, Vending
from sites import MISCONFIGURED, rows

FILES = {
    "PGPASSWORD": ([], "password_file"),
    "AWS_ACCESS_KEY_ID": (["s3"], "access_key_file"),
    "AWS_SECRET_ACCESS_KEY": (["s3"], "secret_key_file"),
    "AWS_SESSION_TOKEN": (["s3"], "session_token_file"),
    "ICELOCK_CATALOG_CLIENT_SECRET": (["catalog"], "client_secret_file"),
}


def provide(site, source, variable, secret):
    if source == "environment":
        site.environment[variable] = secret
        return
    tables, key = FILES[variable]
    (site.storage[tables[0]] if tables else site.storage)[key] = site.secret(variable, secret)
    # The file counts, whatever the environment has.
    site.environment[variable] = "ignored"


@pytest.mark.parametrize("source", ["files", "environment"])
def test_no_secret_shows_in_output_or_is_stored(rest, place, front, catalog, source):
    role, password = place.add_role("owner")
    place.sql(f"ALTER DATABASE {place.name} OWNER TO {role}")
    guard, vending = catalog.guard, catalog.delegation = OAuth(), Vending(front)
    rest.storage["database"] = place.url(role)
    rest.storage["catalog"] |= {"client_id": guard.client_id, "access": vending.mechanism}
    given = front.issue(lifetime=3600).environment()
    given |= {"PGPASSWORD": password, "ICELOCK_CATALOG_CLIENT_SECRET": guard.secret}
    for variable, secret in given.items():
        provide(rest, source, variable, secret)
    rest.init().exercise()
    rest.doctor()
    rest.run("backup", rest.root / "backup")
    worker = rest.serve()
    rest.pack(rows(12))
    worker.wait_for_verdicts(1)
    worker.kill()

    # Messages about a secret that is nearly right are the likeliest to quote it.
    for variable, secret in given.items():
        provide(rest, source, variable, secret + "x")
        rest.fails("audit", "verify")
        rest.doctor(status=1)
        provide(rest, source, variable, secret)

    del given["AWS_ACCESS_KEY_ID"]
    secrets = [*given.values(), *guard.tokens]
    secrets += [secret for identity in vending.issued for secret in (identity.secret, identity.token)]
    files = [path.read_bytes() for path in [worker.log, *rest.root.rglob("*")] if path.is_file()]
    seen = b"\n".join([rest.output.encode(), place.everything(), *files])
    forms = {form for secret in secrets for form in (secret, quote(secret, safe=""), quote_plus(secret))}
    assert [form for form in forms if form.encode() in seen] == []


@pytest.mark.parametrize("form", ["postgres://icelock:hunter2@{}", "postgres://icelock@{}?password=hunter2"])
def test_a_password_in_the_url_is_refused_and_not_repeated(site, place, form):
    site.storage["database"] = form.format(place.url().split("@")[1])
    assert "password_file" in site.configure().fails("init", status=MISCONFIGURED)
    site.fails("doctor")
    assert "hunter2" not in site.output
    assert not any(b"hunter2" in path.read_bytes() for path in site.root.glob("state/**/*") if path.is_file())


def test_replaced_files_take_effect_without_a_restart(site, place, front):
    role, password = place.add_role("owner")
    place.sql(f"ALTER DATABASE {place.name} OWNER TO {role}")
    place.house(site, front).storage["database"] = place.url(role)
    for variable, secret in (front.issue().environment() | {"PGPASSWORD": password}).items():
        provide(site, "files", variable, secret)
    worker = site.init().serve()
    site.pack(rows(0))
    worker.wait_for_verdicts(1)

    front.identities.clear()
    for variable, secret in (front.issue().environment() | {"PGPASSWORD": "another"}).items():
        site.secret(variable, secret)
    place.sql(f"ALTER ROLE {role} PASSWORD 'another'")
    place.sql(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '{role}'")
    site.pack(rows(6))
    worker.wait_for_verdicts(2)
    assert site.states() == {"I-1": "pending", "I-2": "pending"}
