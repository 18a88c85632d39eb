"""Spark, and a REST catalog made of Iceberg's Java library. Both listen on loopback only."""

import contextlib
import json
import os
import sqlite3
import subprocess
import sys
import sysconfig
import uuid
from pathlib import Path

import servers
from pyspark.sql import SparkSession

PACKAGES = Path(sysconfig.get_path("purelib"))
ICEBERG = PACKAGES / "snowpark_connect_deps_iceberg/jars/iceberg-spark-runtime-3.5_2.12-1.9.2.jar"


def start_spark(folder):
    os.environ |= {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
    settings = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.port": servers.free_port(),
        "spark.blockManager.port": servers.free_port(),
        "spark.driver.extraClassPath": ICEBERG,
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -Duser.timezone=UTC",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.shuffle.partitions": 1,
        "spark.sql.session.timeZone": "UTC",
        "spark.sql.warehouse.dir": folder / "spark",
        "spark.sql.extensions": "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions",
        "spark.sql.iceberg.vectorization.enabled": "true",
        "spark.sql.catalog.ice": "org.apache.iceberg.spark.SparkCatalog",
        "spark.sql.catalog.ice.type": "hadoop",
        "spark.sql.catalog.ice.warehouse": f"file://{folder}/iceberg",
    }
    builder = SparkSession.builder.master("local[1]")
    for name, value in settings.items():
        builder = builder.config(name, str(value))
    return builder.getOrCreate()


@contextlib.contextmanager
def catalog_of(site):
    with contextlib.closing(sqlite3.connect(site.root / "state/catalog.db")) as catalog, catalog:
        yield catalog


def register(spark, site):
    """Shows Spark the site's table as it is now, under a new name. Spark comes with no driver for SQLite."""
    with catalog_of(site) as catalog:
        ((pointer,),) = catalog.execute("SELECT metadata_location FROM iceberg_tables WHERE table_name = 'rows'")
    name = f"lake.rows_{uuid.uuid4().hex}"
    spark.sql(f"CALL ice.system.register_table('{name}', '{pointer}')")
    return f"ice.{name}"


class JavaCatalog(servers.Server):
    def __init__(self, warehouse):
        self.warehouse = warehouse

    def prepare(self):
        self.port = servers.free_port()
        self.uri = f"http://127.0.0.1:{self.port}"
        self.classes = f"{self.folder}:{ICEBERG}:{PACKAGES}/pyspark/jars/*"
        source = Path(__file__).with_name("RestCatalog.java")
        subprocess.run(["javac", "-proc:none", "-cp", self.classes, "-d", self.folder, source], check=True)

    def spawn(self, **options):
        command = ["java", "-XX:TieredStopAtLevel=1", "-cp", self.classes, "org.apache.iceberg.rest.RestCatalog"]
        return subprocess.Popen([*command, str(self.port), self.warehouse], **options)

    def ready(self):
        return servers.get(f"{self.uri}/v1/config") is not None

    def metadata(self):
        return json.loads(servers.get(f"{self.uri}/v1/namespaces/lake/tables/rows"))["metadata"]
