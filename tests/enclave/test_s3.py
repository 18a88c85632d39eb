"""The settings under [storage.s3]."""

import hashlib
import random
import subprocess

import pytest
from certificates import Authority
from front import Front, refusal
from servers import BUCKET
from sites import FAULT, MISCONFIGURED, ids, rows
from web import Reply

MIB = 2**20
ENCRYPTION = "x-amz-server-side-encryption"


def test_only_the_named_authority_is_trusted(site, place, seaweed, authority, tmp_path):
    with Front(seaweed, authority.context()) as front:
        place.house(site, front)
        assert "certificate" in site.configure().fails("init").lower()
        site.storage["s3"]["ca"] = Authority(tmp_path / "another").ca
        assert "certificate" in site.configure().fails("init", SSL_CERT_FILE=str(authority.ca)).lower()
        assert front.requests == []
        site.storage["s3"]["ca"] = authority.ca
        site.init().exercise()
    assert ids(place.table()) == list(range(12))
    assert not [path for name in ("vault", "warehouse") for path in site.root.glob(f"state/{name}/**/*")]


def test_the_bucket_can_be_part_of_the_hosts_name(site, place, seaweed, authority, tmp_path):
    hosts = tmp_path / "hosts"
    hosts.write_text(f"127.0.0.1 localhost s3.test {BUCKET}.s3.test\n")
    # Only icelock sees these names, so no resolver is asked for them.
    script = 'mount --bind "$0" /etc/hosts && exec "$@"'
    site.wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, hosts]
    if subprocess.run([*site.wrapper, "true"], capture_output=True).returncode:
        pytest.skip("user namespaces are not allowed")
    with Front(seaweed, authority.context()) as front:
        host = f"s3.test:{front.server_port}"
        place.house(site, front).storage["s3"] = {
            "endpoint": f"https://{host}",
            "ca": authority.ca,
            "path_style": False,
        }
        site.init().exercise()
    assert {request.headers["Host"] for request in front.requests} == {f"{BUCKET}.{host}"}


def test_large_files_go_up_in_parts_and_are_encrypted_as_asked(site, place, front):
    place.house(site, front).storage["s3"] |= {"part_size": "5MiB", "encryption": "aws:kms", "kms_key": "key-1"}
    noise = random.Random(1)
    # Random, so that the Parquet file stays large too.
    records = [{"id": key, "part": "a", "value": noise.randbytes(30_000).hex()} for key in range(220)]
    site.init().publish(records)
    site.verify()
    assert place.table().scan().to_arrow().sort_by("id")["value"].to_pylist() == [row["value"] for row in records]
    digest = hashlib.sha256((site.folder / "rows.jsonl").read_bytes()).hexdigest()
    (original,) = [key for key in place.keys("vault") if key.endswith(digest)]
    assert hashlib.sha256(place.read(original)).hexdigest() == digest

    puts = [request for request in front.requests if request.method == "PUT"]
    parts = [request for request in puts if "partNumber" in request.query]
    assert max(len(request.body) for request in puts) == 5 * MIB
    assert {request.path.endswith(".parquet") for request in parts} == {True, False}
    starts = [request for request in front.requests if request.method == "POST" and "uploads" in request.query]
    for request in starts + [request for request in puts if "partNumber" not in request.query]:
        assert (request.headers[ENCRYPTION], request.headers[f"{ENCRYPTION}-aws-kms-key-id"]) == ("aws:kms", "key-1")
    # S3 refuses the header anywhere else.
    assert not any(ENCRYPTION in other.headers for other in parts + [r for r in front.requests if r.method == "GET"])


def test_seaweedfs_encrypts_every_object(site, place):
    place.house(site).storage["s3"]["encryption"] = "AES256"
    site.init().exercise()
    assert {place.s3.head_object(Bucket=BUCKET, Key=key).get("ServerSideEncryption") for key in place.keys()} == {
        "AES256"
    }


def test_a_part_size_that_s3_would_refuse(site, place):
    place.house(site).storage["s3"]["part_size"] = "4MiB"
    assert "5 MiB" in site.configure().fails("init", status=MISCONFIGURED)


def test_missing_credentials_are_named_and_not_looked_for(site, place, front, bystander):
    place.house(site, front)
    del site.environment["AWS_ACCESS_KEY_ID"], site.environment["AWS_SECRET_ACCESS_KEY"]
    sources = ["AWS_EC2_METADATA_SERVICE_ENDPOINT", "AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_ENDPOINT_URL"]
    said = site.configure().fails("init", status=MISCONFIGURED, **dict.fromkeys(sources, bystander.url))
    assert "access_key_file" in said and "AWS_ACCESS_KEY_ID" in said
    assert front.requests == []


def test_neither_a_proxy_nor_a_redirect_is_followed(site, place, front, bystander):
    place.house(site, front)
    site.environment |= dict.fromkeys(["http_proxy", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"], bystander.url)
    site.init().publish(rows(0))
    site.pack(rows(6))
    front.answer = lambda request: Reply(307, headers={"Location": bystander.url + request.target})
    site.fails("ingest")


def test_a_failed_request_is_tried_again_and_an_outage_loses_nothing(site, place, front):
    place.house(site, front).init()
    front.faults += [refusal(503, "SlowDown"), refusal(500, "InternalError")]
    site.publish(rows(0))
    site.pack(rows(6))
    front.faults += [refusal(503, "ServiceUnavailable")] * 1000
    site.fails("ingest", status=FAULT)
    front.faults.clear()
    site.run("ingest")
    assert site.states() == {"I-1": "published", "I-2": "pending"}
    site.verify()


def test_a_request_that_hangs_is_tried_again(site, place, front):
    place.house(site, front).storage["s3"]["timeout"] = "2s"
    hold = front.hold("PUT", ".parquet")
    site.init().publish(rows(0))
    assert hold.request
    site.verify()
