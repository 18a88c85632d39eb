"""Finding a REST catalog, signing in to it, and reaching the files of its tables."""

import time

import pyarrow as pa
import pytest
from pyiceberg.catalog.rest import RestCatalog
from rest_access import Bearer, OAuth, Signing, SigV4, Vending
from rest_catalog import Catalog
from servers import BUCKET
from sites import FAULT, METRICS, ids, rows
from web import Mock, Reply


def use_oauth(site, catalog, **terms):
    catalog.guard = OAuth(**terms)
    secret = site.secret("client", catalog.guard.secret)
    site.storage["catalog"] |= {"client_id": catalog.guard.client_id, "client_secret_file": secret}
    return catalog.guard


def delegate(site, place, front, catalog, delegation):
    """The site's own credentials then reach only its vault."""
    catalog.delegation = delegation
    site.storage["catalog"]["access"] = delegation.mechanism
    site.environment |= front.issue(f"{place.name}/vault").environment()
    return delegation


def test_the_catalog_places_tables_in_nested_namespaces(rest, catalog, place):
    rest.add_feed("deep", "lake.deep.er.rows")
    rest.add_feed("other", "lake.other")
    rest.metrics.append(
        METRICS | {"name": "theirs", "table": "lake.theirs", "metrics": [{"name": "t", "agg": "count"}]}
    )
    client = RestCatalog("mock", uri=catalog.uri, warehouse=catalog.warehouse, **place.file_io)
    client.create_namespace("lake")
    theirs = pa.Table.from_pylist(rows(0))
    client.create_table("lake.theirs", theirs.schema).append(theirs)
    rest.init().exercise()
    rest.publish(rows(20), "deep")
    rest.publish(rows(30), "other")
    rest.verify()
    assert ids(client.load_table("lake.rows")) == list(range(12))
    assert ids(client.load_table("lake.deep.er.rows")) == list(range(20, 26))
    assert client.load_table("lake.rows").location().startswith(f"s3://{BUCKET}/{place.name}/tables/")
    assert {"lake.rows", "lake.deep.er.rows", "lake.other"} <= {table["table"] for table in rest.run("table", "list")}
    assert len(rest.export("t", "--by", "part")["export"]["result"]["rows"]) == 2
    assert [name for name, check in rest.doctor().items() if check["outcome"] == "failed"] == []


def test_the_site_can_place_its_tables(rest, catalog, place):
    rest.storage["warehouse"] = f"s3://{BUCKET}/{place.name}/warehouse"
    rest.init().publish(rows(0))
    assert place.table_in(catalog).location().startswith(rest.storage["warehouse"])


@pytest.mark.parametrize(
    ("default", "own", "override", "used"),
    [("d", None, None, "d"), ("d", "own", None, "own"), ("d", "own", "a/b", "a/b"), (None, None, None, None)],
)
def test_an_override_beats_the_sites_prefix_and_that_beats_a_default(rest, catalog, default, own, override, used):
    catalog.prefix = used
    catalog.config = {"defaults": {"prefix": default} if default else {}}
    catalog.config["overrides"] = {"prefix": override} if override else {}
    rest.storage["catalog"] |= {"prefix": own} if own else {}
    rest.init().publish(rows(0))


def test_a_catalog_with_its_own_authority(rest, place, authority):
    with Catalog(place.s3, f"{place.name}/tables", authority.context()) as catalog:
        rest.storage["catalog"]["uri"] = catalog.uri
        assert "certificate" in rest.configure().fails("init").lower()
        assert catalog.requests == []
        rest.storage["catalog"]["ca"] = authority.ca
        rest.init().publish(rows(0))


def test_a_replaced_bearer_token_takes_effect_without_a_restart(rest, catalog):
    guard = catalog.guard = Bearer()
    assert "401" in rest.configure().fails("init")
    rest.run("init", ICELOCK_CATALOG_TOKEN=guard.issue())
    rest.storage["catalog"]["token_file"] = rest.secret("token", guard.issue())
    worker = rest.configure().serve()
    for count in (1, 2):
        rest.pack(rows(count * 6))
        worker.wait_for_verdicts(count)
        guard.end_all()
        rest.secret("token", guard.issue())
    assert rest.states() == {"I-1": "pending", "I-2": "pending"}


@pytest.mark.parametrize("status", [401, 419])
def test_a_refused_token_is_renewed(rest, catalog, front, place, status):
    guard = use_oauth(rest, catalog, scope="PRINCIPAL_ROLE:ALL")
    guard.ended_status = status
    rest.storage["catalog"]["scope"] = guard.scope
    rest.init().pack(rows(0))
    hold = front.hold("PUT", ".parquet")
    ingest = rest.start("ingest")
    ingest.wait_for(lambda: hold.request, "a data file")
    guard.end_all()
    hold.release()
    assert ingest.process.wait() == 0
    assert status in [request.status for request in catalog.requests]
    rest.approve("I-1")
    rest.verify()
    assert ids(place.table_in(catalog)) == list(range(6))


def test_tokens_and_vended_credentials_are_renewed_before_they_end(rest, place, front, catalog):
    guard = use_oauth(rest, catalog, lifetime=3)
    vending = delegate(rest, place, front, catalog, Vending(front, lifetime=3))
    worker = rest.init().serve()
    rest.pack(rows(0))
    worker.wait_for_verdicts(1)
    tokens, keys = {f"Bearer {token}" for token in guard.tokens}, {identity.key for identity in vending.issued}
    time.sleep(3.5)
    catalog.requests.clear()
    front.requests.clear()
    rest.pack(rows(6))
    worker.wait_for_verdicts(2)
    assert not tokens & {request.headers["Authorization"] for request in catalog.requests}
    assert not keys & {request.access_key for request in front.requests}
    assert rest.states() == {"I-1": "pending", "I-2": "pending"}


def test_tokens_can_come_from_another_server(rest, catalog):
    guard = catalog.guard = OAuth()
    with Mock() as provider:
        provider.answer = guard.grant
        rest.storage["catalog"] |= {"client_id": guard.client_id, "token_url": f"{provider.url}/realms/x/token"}
        assert "invalid_client" in rest.configure().fails("init", ICELOCK_CATALOG_CLIENT_SECRET="wrong")
        rest.environment["ICELOCK_CATALOG_CLIENT_SECRET"] = guard.secret
        rest.init().publish(rows(0))
    assert {request.path for request in provider.requests} == {"/realms/x/token"}
    assert not any("oauth" in request.path for request in catalog.requests)


@pytest.mark.parametrize("service", ["s3", "execute-api"])
def test_sigv4(rest, catalog, front, place, service):
    identity = front.issue(lifetime=3600)
    catalog.guard = SigV4(identity, service)
    rest.environment |= identity.environment()
    rest.storage["catalog"]["sigv4"] = service
    # The separator in its path is escaped once for S3, and twice for any other service.
    rest.add_feed("deep", "lake.deep.rows")
    rest.init().publish(rows(0), "deep")
    rest.verify()
    assert ids(place.table_in(catalog, "lake.deep.rows")) == list(range(6))


@pytest.mark.parametrize("field", ["storage-credentials", "config"])
def test_vended_credentials_are_fetched_again_when_s3_refuses_them(rest, place, front, catalog, field):
    vending = delegate(rest, place, front, catalog, Vending(front, field=field))
    rest.init().exercise()
    rest.pack(rows(12))
    hold = front.hold("PUT", ".parquet")
    ingest = rest.start("ingest")
    ingest.wait_for(lambda: hold.request, "a data file")
    for identity in vending.issued:
        identity.expires = 0
    hold.release()
    assert (ingest.process.wait(), hold.request.status) == (0, 400)
    rest.approve("I-4")
    rest.verify()
    assert ids(place.table_in(catalog)) == list(range(18))


@pytest.mark.parametrize("spelling", [None, "s3.signer", "signer"])
def test_remote_signing(rest, place, front, catalog, spelling):
    use_oauth(rest, catalog)
    older = spelling and {f"{spelling}.uri": catalog.uri, f"{spelling}.endpoint": Signing.OLDER_ROUTE}
    delegate(rest, place, front, catalog, Signing(front, older))
    rest.init().exercise()
    assert ids(place.table_in(catalog)) == list(range(12))


def test_endpoints_that_the_catalog_names_are_not_used(rest, place, front, catalog, bystander):
    use_oauth(rest, catalog)
    delegate(rest, place, front, catalog, Vending(front))
    elsewhere = dict.fromkeys(["uri", "s3.endpoint", "oauth2-server-uri", "s3.proxy-uri"], bystander.url)
    elsewhere["client.refresh-credentials-endpoint"] = f"{bystander.url}/credentials"
    catalog.config["overrides"] |= elsewhere
    catalog.table_config = elsewhere
    rest.init().publish(rows(0))
    assert ids(place.table_in(catalog)) == list(range(6))


@pytest.mark.parametrize("key", ["s3.signer.uri", "s3.signer.endpoint", "signer.uri", "signer.endpoint", None])
def test_a_signer_elsewhere_is_not_contacted(rest, place, front, catalog, bystander, key):
    signing = delegate(rest, place, front, catalog, Signing(front, key and {key: f"{bystander.url}/sign"}))
    if not key:
        signing.redirect = lambda uri: uri.replace(front.url, bystander.url)
    rest.init().pack(rows(0))
    rest.fails("ingest")
    assert rest.states() == {"I-1": "checking"}


def test_a_redirect_is_not_followed(rest, catalog, bystander):
    rest.init().pack(rows(0))
    catalog.answer = lambda request: Reply(307, headers={"Location": bystander.url + request.target})
    rest.fails("ingest", status=FAULT)
