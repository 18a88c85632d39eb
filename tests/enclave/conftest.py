"""The servers are shared. Each test has its own site, database, prefix and mocks."""

import os

import pytest
from browsing import browser, console  # noqa: F401 (pytest finds fixtures here)
from certificates import Authority
from front import Front
from places import Place
from rest_catalog import Catalog
from servers import Postgres, Seaweed, Trino, aws_environment
from sites import Site
from web import Mock


def pytest_configure(config):
    config.addinivalue_line("markers", "trino: needs Trino, which is large and slow to start, or DuckDB")
    # Neither the user's own AWS settings nor a proxy may lead a client away from the test's servers.
    for name in [name for name in os.environ if name.startswith(("AWS_", "PG", "PYICEBERG_"))]:
        del os.environ[name]
    os.environ |= aws_environment() | {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}
    os.environ |= {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def seaweed():
    with Seaweed() as server:
        yield server


@pytest.fixture(scope="session")
def server():
    with Trino() as server:
        yield server


@pytest.fixture
def place(postgres, seaweed):
    return Place(postgres, seaweed)


@pytest.fixture
def site(tmp_path):
    """Not yet initialised."""
    with Site(tmp_path) as site:
        yield site


@pytest.fixture
def front(seaweed):
    with Front(seaweed) as front:
        yield front


@pytest.fixture
def catalog(place):
    with Catalog(place.s3, f"{place.name}/tables") as catalog:
        yield catalog


@pytest.fixture
def rest(site, place, front, catalog):
    """A site whose tables the mock catalog places. Not yet initialised."""
    place.house(site, front)
    del site.storage["warehouse"]
    site.storage["catalog"] = {"uri": catalog.uri, "warehouse": catalog.warehouse}
    return site


@pytest.fixture
def bystander():
    """A server that the site's configuration does not name."""
    with Mock() as mock:
        yield mock
    assert mock.connections == 0, mock.requests


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path / "authority")
