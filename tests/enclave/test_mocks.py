"""The mocks are held against clients that we did not write, before icelock is held against them."""

import time

import boto3
import pyarrow as pa
import pytest
import requests
from botocore.awsrequest import AWSRequest
from botocore.exceptions import ClientError
from pyiceberg.catalog.rest import RestCatalog
from pyiceberg.exceptions import CommitFailedException, CommitStateUnknownException, ForbiddenError, OAuthError
from pyiceberg.io.fsspec import S3V4RestSigner
from rest_access import OAuth, Signing, SigV4, Vending
from rest_tables import key_of
from servers import BUCKET, REGION
from sites import ids

ROWS = pa.table({"id": [1, 2, 3]})


def connect(catalog, properties):
    return RestCatalog("mock", uri=catalog.uri, warehouse=catalog.warehouse, **properties)


def create(client):
    client.create_namespace("lake")
    return client.create_table("lake.rows", ROWS.schema)


def test_namespaces_and_pages(catalog, place):
    client = connect(catalog, place.file_io)
    for namespace in ["a", "a.b", "a.c"]:
        client.create_namespace(namespace)
    for name in ["x", "y"]:
        client.create_table(f"a.b.{name}", ROWS.schema).append(ROWS)
    assert client.list_namespaces("a") == [("a", "b"), ("a", "c")]
    assert client.list_tables("a.b") == [("a", "b", "x"), ("a", "b", "y")]
    assert ids(client.load_table("a.b.y")) == [1, 2, 3]
    url = f"{catalog.uri}/v1/{catalog.prefix}/namespaces/a%1Fb/tables"
    first = requests.get(url, {"pageToken": ""}).json()
    second = requests.get(url, {"pageToken": first["next-page-token"]}).json()
    assert [item["name"] for item in first["identifiers"] + second["identifiers"]] == ["x", "y"]
    assert second["next-page-token"] is None


def test_conflicts_and_faults(catalog, place):
    client = connect(catalog, place.file_io)
    table = create(client)
    table.append(ROWS)
    stale = client.load_table("lake.rows")
    catalog.fail_next_commit(status=500, applies=True)
    with pytest.raises(CommitStateUnknownException):
        table.append(ROWS)
    assert ids(client.load_table("lake.rows")) == [1, 1, 2, 2, 3, 3]
    with pytest.raises(CommitFailedException):
        stale.manage_snapshots().create_branch(stale.current_snapshot().snapshot_id, "main").commit()


@pytest.mark.parametrize("status", [401, 419])
def test_oauth(catalog, place, status):
    guard = catalog.guard = OAuth()
    guard.ended_status = status
    properties = place.file_io | {"oauth2-server-uri": f"{catalog.uri}/v1/oauth/tokens"}
    with pytest.raises(OAuthError):
        connect(catalog, properties | {"credential": "icelock:wrong"})
    client = connect(catalog, properties | {"credential": f"icelock:{guard.secret}"})
    guard.end_all()
    create(client)
    assert status in [request.status for request in catalog.requests[2:]]


def test_sigv4(catalog, place, front):
    identity = front.issue(lifetime=3600)
    catalog.guard = SigV4(identity, "execute-api")
    properties = place.file_io | {"rest.sigv4-enabled": "true", "client.region": REGION}
    properties |= {"client.access-key-id": identity.key, "client.session-token": identity.token}
    client = connect(catalog, properties | {"client.secret-access-key": identity.secret})
    create(client)
    client.create_namespace("lake.inner")
    assert client.list_tables("lake.inner") == []
    with pytest.raises(ForbiddenError):
        connect(catalog, properties | {"client.secret-access-key": "wrong"})


def test_vended_credentials_are_confined_and_expire(catalog, front):
    vending = catalog.delegation = Vending(front, field="config")
    table = create(connect(catalog, {"s3.endpoint": front.url, "s3.region": REGION, "s3.resolve-region": "false"}))
    identity = vending.issued[-1]
    session = boto3.Session(identity.key, identity.secret, identity.token, REGION)
    s3 = session.client("s3", endpoint_url=front.url)
    assert s3.get_object(Bucket=BUCKET, Key=key_of(table.metadata_location))["Body"].read()
    assert table.io.new_input(table.metadata_location).open().read()
    with pytest.raises(ClientError, match="AccessDenied"):
        s3.get_object(Bucket=BUCKET, Key="elsewhere")
    identity.expires = time.time()
    with pytest.raises(ClientError, match="ExpiredToken"):
        s3.get_object(Bucket=BUCKET, Key=key_of(table.metadata_location))


def test_remote_signing(catalog, place, front):
    properties = {"s3.signer.uri": catalog.uri, "s3.signer.endpoint": Signing.OLDER_ROUTE}
    catalog.delegation = Signing(front, properties)
    table = create(connect(catalog, place.file_io))
    request = AWSRequest("GET", f"{front.url}/{BUCKET}/{key_of(table.metadata_location)}")
    request.context["client_region"] = REGION
    S3V4RestSigner(properties | {"uri": catalog.uri})(request)
    assert requests.get(request.url, headers=dict(request.headers)).json()["location"] == table.location()
    assert requests.delete(request.url, headers=dict(request.headers)).status_code == 403
