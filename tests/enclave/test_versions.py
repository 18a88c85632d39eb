"""Purges in a bucket that keeps versions, on MinIO."""

import io

import pyarrow.parquet as pq
import pytest
from daemons import Minio
from front import Front, refusal
from places import Place
from servers import BUCKET
from sites import ids, rows

SPILL = "zz-spilled-4471"


@pytest.fixture
def place(postgres):
    with Minio() as minio:
        yield Place(postgres, minio)


class Stingy(Front):
    """Refuses the requests that have one of these parameters, as S3 does for credentials without that right."""

    def __init__(self, server, refused):
        super().__init__(server)
        self.refused = set(refused)

    def authorise(self, request, target):
        super().authorise(request, target)
        if self.refused & set(request.query):
            raise refusal(403, "AccessDenied")


def set_versioning(place, status):
    place.s3.put_bucket_versioning(Bucket=BUCKET, VersioningConfiguration={"Status": status})


def listed(place, kind, prefix=None):
    prefix = prefix or f"{place.name}/"
    pages = place.s3.get_paginator("list_object_versions").paginate(Bucket=BUCKET, Prefix=prefix)
    return [item for page in pages for item in page.get(kind, [])]


def with_the_spill(place):
    """The keys of which any version has it."""
    keys = []
    for version in listed(place, "Versions"):
        content = place.s3.get_object(Bucket=BUCKET, Key=version["Key"], VersionId=version["VersionId"])["Body"].read()
        if content.startswith(b"PAR1"):
            content = str(pq.read_table(io.BytesIO(content)).to_pylist()).encode()
        if SPILL.encode() in content:
            keys.append(version["Key"])
    return keys


@pytest.mark.parametrize("status", ["Enabled", "Suspended"])
def test_a_purge_deletes_old_versions_and_markers(site, place, status):
    set_versioning(place, "Enabled")
    place.house(site).init().publish(rows(0))
    spill = site.publish(rows(6, value=SPILL))["id"]
    set_versioning(place, status)
    site.run("table", "maintain", "--keep", "0s")
    assert set(with_the_spill(place)) - place.keys(), "maintenance has deleted no file with the spill"
    neighbour = f"{place.name}-neighbour/file"
    place.s3.put_object(Bucket=BUCKET, Key=neighbour, Body=b"theirs")
    place.s3.delete_object(Bucket=BUCKET, Key=neighbour)
    warned = site.doctor()["warehouse"]

    site.approve(site.as_auditor("purge", spill)["id"])
    assert with_the_spill(place) == []
    assert listed(place, "DeleteMarkers") == []
    assert all(version["IsLatest"] for version in listed(place, "Versions"))
    assert listed(place, "DeleteMarkers", neighbour)
    assert ids(place.table()) == list(range(6))
    site.verify()
    assert warned["outcome"] == "warned" and "old versions" in warned["detail"]
    checks = site.doctor()
    assert (checks["vault"]["outcome"], checks["warehouse"]["outcome"]) == ("passed", "passed")


def test_a_purge_reads_every_page_of_versions(site, place):
    set_versioning(place, "Enabled")
    place.house(site).init()
    spill = site.publish(rows(0, value=SPILL))["id"]
    # These sort before all of the vault's own files, and fill more than the first page.
    for number in range(1050):
        place.s3.put_object(Bucket=BUCKET, Key=f"{place.name}/vault/-/{number // 100}", Body=b"")
    site.approve(site.as_auditor("purge", spill)["id"])
    assert with_the_spill(place) == []
    assert len(listed(place, "Versions", f"{place.name}/vault/-/")) == 11


@pytest.mark.parametrize("refused", [["versionId"], ["versioning", "versions"]])
def test_a_purge_that_cannot_delete_old_versions_waits(site, place, refused):
    set_versioning(place, "Enabled")
    with Stingy(place.seaweed, refused) as front:
        place.house(site, front).init()
        spill = site.publish(rows(0, value=SPILL))["id"]
        set_versioning(place, "Suspended")
        purge = site.as_auditor("purge", spill)["id"]
        for reviewer in ["reviewer1", "reviewer2"]:
            site.attempt("approve", purge, "--key", reviewer, "--reason", "fine")
        assert site.states()[purge] == "approved"
        assert "s3:DeleteObjectVersion" in site.output
        assert "a purge could not finish" in site.doctor()["vault"]["detail"]

        front.refused.clear()
        site.run("ingest")
        assert site.states()[purge] == "published"
        assert with_the_spill(place) == []


def test_without_versioning_a_purge_needs_no_right_to_versions(site, place):
    with Stingy(place.seaweed, ["versioning", "versions", "versionId"]) as front:
        place.house(site, front).init()
        spill = site.publish(rows(0, value=SPILL))["id"]
        site.approve(site.as_auditor("purge", spill)["id"])
        assert with_the_spill(place) == []
        assert site.doctor()["vault"]["outcome"] == "passed"
