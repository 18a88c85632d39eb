"""A site with readers, and the ways in which they read."""

import contextlib
import json
import os
import subprocess

import adbc_driver_flightsql.dbapi
import boto3
import botocore.config
import requests
from conftest import BINARY
from partner_site import PartnerSite, csv
from partner_tools import ssh_keygen
from pyiceberg.catalog.rest import RestCatalog

# `ana` reads everything, `ben` has `card` masked, `cy` has a row filter, and `dee` is not cleared for the table.
READERS = {"ana": "RESTRICTED", "ben": "INTERNAL", "cy": "RESTRICTED", "dee": "PUBLIC"}
COLUMNS = [
    {"name": "id", "logicalType": "integer", "primaryKey": True},
    {"name": "region", "logicalType": "string"},
    {"name": "card", "logicalType": "string", "classification": "RESTRICTED"},
    {"name": "note", "logicalType": "string"},
]
FIRST = ["1,north,zq_card1,plain", "2,south,zq_card2,zq_filtered", "3,north,zq_card3,plain"]


class ReaderSite(PartnerSite):
    def __init__(self, root):
        super().__init__(root)
        for name, clearance in READERS.items():
            (root / f"keys/{name}.pub").write_bytes(ssh_keygen(root / name))
            self.settings["people"][name] = {"key": f"keys/{name}.pub", "roles": ["reader"], "clearance": clearance}
        self.objects = [{"name": "orders", "properties": json.loads(json.dumps(COLUMNS))}]
        self.feed["readers"] = ["ana", "ben", "dee", {"name": "cy", "where": "region = 'north'"}]

    def start(self, **feed):
        """Publishes the first three rows as I-1."""
        self.configure(**feed)
        self.publish(*FIRST)
        return self

    def stage(self, *rows, state="pending"):
        self.sequence += 1
        return self.send(csv("id,region,card,note", *rows), f"orders-{self.sequence}.csv", state)

    def publish(self, *rows):
        return self.approve(self.stage(*rows))

    def sql(self, query, *words, person="ana"):
        return [tuple(row.values()) for row in self.run("sql", query, "--key", person, *words)]

    def refusal(self, query, *words, person="ana"):
        ran = self.attempt("sql", query, "--key", person, *words)
        assert ran.returncode in (1, 2) and ran.stdout == "", (ran.returncode, ran.stdout, ran.stderr)
        return ran.stderr

    def ask(self, *words):
        return self.run(*words, "--key", "auditor", "--reason", "needed")

    def hold(self, name):
        self.ask("table", "hold", "sales.orders", "--name", name, "--for", "1d")

    def reads(self, *words):
        return self.run("audit", "search", "--event", "read", *words)

    @contextlib.contextmanager
    def serve(self):
        command = [BINARY, "serve", "--listen", "127.0.0.1:0", "--log-level", "debug"]
        log = self.root.parent / "serve.log"
        clock = self.root.parent / "clock"
        clock.write_text("0")
        options = {"cwd": self.root, "env": os.environ | {"ICELOCK_TEST_CLOCK": str(clock)}}
        with log.open("w") as output, subprocess.Popen(command, stderr=output, **options) as server:
            while "The console is at" not in log.read_text():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    assert server.wait(0.05) is None, log.read_text()
            try:
                yield Served(self, (self.root / "state/console.url").read_text())
            finally:
                server.terminate()
        assert "zq_" not in log.read_text()


class Served:
    def __init__(self, site, url):
        self.site = site
        self.url = url

    def let_access_expire(self):
        """Sets the server's clock sixteen minutes ahead."""
        (self.site.root.parent / "clock").write_text("960")

    def token(self, person):
        return self.site.run("token", "--server", self.url, "--key", person)["token"]

    def client_token(self, client):
        form = {"grant_type": "client_credentials"} | {key: client[key] for key in ["client_id", "client_secret"]}
        return self.call("", "/iceberg/v1/oauth/tokens", "POST", data=form).json()["access_token"]

    def catalog(self, person=None, **settings):
        if person:
            settings["token"] = self.token(person)
        return RestCatalog("icelock", uri=f"{self.url}/iceberg", **settings)

    def call(self, token, path, method="GET", **options):
        headers = {"Authorization": f"Bearer {token}"}
        return requests.request(method, self.url + path, headers=headers, timeout=60, **options)

    def load(self, token, table="orders", namespace="sales"):
        return self.call(token, f"/iceberg/v1/namespaces/{namespace}/tables/{table}")

    def s3(self, config):
        """Amazon's client, with the credentials that came with a table."""
        return boto3.client(
            "s3",
            endpoint_url=config["s3.endpoint"],
            region_name=config["s3.region"],
            aws_access_key_id=config["s3.access-key-id"],
            aws_secret_access_key=config["s3.secret-access-key"],
            aws_session_token=config.get("s3.session-token"),
            config=botocore.config.Config(s3={"addressing_style": "path"}, retries={"max_attempts": 0}),
        )

    def flight(self, token=None, **options):
        if token:
            options["adbc.flight.sql.authorization_header"] = f"Bearer {token}"
        return adbc_driver_flightsql.dbapi.connect(self.url.replace("http", "grpc"), options, autocommit=True)

    def flight_rows(self, query, token=None, **options):
        with self.flight(token, **options) as connection, connection.cursor() as cursor:
            cursor.execute(query)
            return cursor.fetchall()


def fetch(s3, uri, **options):
    bucket, key = uri.removeprefix("s3://").split("/", 1)
    return s3.get_object(Bucket=bucket, Key=key, **options)["Body"].read()


def ids(table, **options):
    return sorted(table.scan(**options).to_arrow()["id"].to_pylist())
