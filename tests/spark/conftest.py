"""Spark and S3 are shared. Each test has its own site."""

import uuid

import pytest
from engines import JavaCatalog, start_spark
from servers import ACCESS_KEY, BUCKET, SECRET_KEY, Seaweed
from sites import Site


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    session = start_spark(tmp_path_factory.mktemp("spark"))
    yield session
    session.stop()


@pytest.fixture(scope="session")
def seaweed():
    with Seaweed() as server:
        yield server


@pytest.fixture
def site(tmp_path):
    """Not yet initialised."""
    with Site(tmp_path) as site:
        yield site


@pytest.fixture
def java(site, seaweed):
    """The catalog of `site`."""
    with JavaCatalog(f"s3://{BUCKET}/{uuid.uuid4().hex}") as catalog:
        site.storage["catalog"] = {"uri": catalog.uri}
        site.storage["s3"] = {"endpoint": seaweed.endpoint}
        site.environment |= {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}
        yield catalog
