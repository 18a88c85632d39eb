"""One site's share of the servers: a database, and a prefix in the bucket."""

import json
import urllib.request
import uuid

import boto3
import botocore.config
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.table import StaticTable
from servers import ACCESS_KEY, BUCKET, REGION, SECRET_KEY


class Place:
    def __init__(self, postgres, seaweed):
        self.postgres, self.seaweed = postgres, seaweed
        self.name = f"site_{uuid.uuid4().hex[:12]}"
        postgres.psql("-c", f"CREATE DATABASE {self.name} OWNER icelock")
        config = botocore.config.Config(proxies={}, request_checksum_calculation="when_required")
        session = boto3.Session(ACCESS_KEY, SECRET_KEY, region_name=REGION)
        self.s3 = session.client("s3", endpoint_url=seaweed.endpoint, config=config)
        self.file_io = {"s3.endpoint": seaweed.endpoint, "s3.region": REGION, "s3.resolve-region": "false"}
        self.file_io |= {"s3.access-key-id": ACCESS_KEY, "s3.secret-access-key": SECRET_KEY}

    def house(self, site, front=None):
        """Configures all of the site's storage. S3 is reached directly, or through `front`."""
        site.storage["database"] = self.url()
        site.storage["warehouse"] = f"s3://{BUCKET}/{self.name}/warehouse"
        site.storage["vault"] = f"s3://{BUCKET}/{self.name}/vault"
        site.storage["s3"] = {"endpoint": front.url if front else self.seaweed.endpoint}
        direct = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}
        site.environment |= front.issue().environment() if front else direct
        return site

    def house_with_rest(self, site):
        """The same, but with the tables in SeaweedFS's own REST catalog."""
        bucket = self.name.replace("_", "")
        body = json.dumps({"name": bucket}).encode()
        request = AWSRequest("PUT", f"{self.seaweed.endpoint}/buckets", {"Content-Type": "application/json"}, body)
        S3SigV4Auth(Credentials(ACCESS_KEY, SECRET_KEY), "s3", REGION).add_auth(request)
        urllib.request.urlopen(urllib.request.Request(request.url, body, dict(request.headers), method="PUT")).close()
        del self.house(site).storage["warehouse"]
        catalog = {"uri": self.seaweed.catalog, "warehouse": f"s3://{bucket}/", "prefix": bucket, "sigv4": "s3"}
        site.storage["catalog"] = catalog

    def url(self, role="icelock"):
        return self.postgres.url(self.name, role)

    def sql(self, statement):
        return self.postgres.psql("-c", statement, database=self.name).splitlines()

    def add_role(self, purpose):
        """Its name and its password. Roles belong to the whole server, so the name is this place's own."""
        role, password = f"{self.name}_{purpose}", f"pg:{uuid.uuid4().hex}@/ x"
        self.sql(f"CREATE ROLE {role} LOGIN PASSWORD '{password}'")
        return role, password

    def keys(self, folder=""):
        pages = self.s3.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=f"{self.name}/{folder}")
        return {item["Key"] for page in pages for item in page.get("Contents", [])}

    def read(self, key):
        return self.s3.get_object(Bucket=BUCKET, Key=key)["Body"].read()

    def everything(self):
        """The database's dump and every object, as they are."""
        dump = self.postgres.dump(self.name)
        return b"\n".join([dump, *map(self.read, self.keys())])

    def table(self, name="lake.rows"):
        uri = self.url().replace("postgres://", "postgresql+psycopg://")
        with SqlCatalog("icelock", uri=uri, init_catalog_tables="false", **self.file_io) as catalog:
            return catalog.load_table(name)

    def table_in(self, catalog, name="lake.rows"):
        """From the mock's state, so that reading needs none of its credentials."""
        return StaticTable.from_metadata(catalog.state.tables[tuple(name.split("."))][0], self.file_io)
