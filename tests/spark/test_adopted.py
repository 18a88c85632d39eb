"""Exports from a table that Spark made of files which lack their partition columns, and have no field ids."""

import datetime as dt

from engines import catalog_of

SALES = [("north", 2024, dt.date(2024, 5, 1), 10)] * 10 + [("south", 2025, dt.date(2025, 6, 2), 20)] * 10
COLUMNS = "region string, year bigint, day date, amount bigint"
METRICS = {
    "name": "sales",
    "table": "other.sales",
    "label": "INTERNAL",
    "disclosure": {"unit": "row"},
    "dimensions": [{"name": "region"}, {"name": "year"}, {"name": "day"}],
    "metrics": [
        {"name": "total", "agg": "sum", "expr": "amount"},
        {"name": "sales", "agg": "count"},
        {"name": "unrewarded", "agg": "sum", "expr": "amount", "filter": "bonus IS NULL"},
    ],
}


def test_partition_columns_are_taken_from_the_partitions(spark, site, tmp_path):
    spark.createDataFrame(SALES, COLUMNS).write.partitionBy("region", "year", "day").parquet(f"{tmp_path}/files")
    spark.sql(f"CREATE TABLE ice.other.sales ({COLUMNS}) USING iceberg PARTITIONED BY (region, year, day)")
    spark.sql(f"CALL ice.system.add_files('other.sales', '`parquet`.`file://{tmp_path}/files`')")
    # No file has this column, and each has just one of its type.
    spark.sql("ALTER TABLE ice.other.sales ADD COLUMN bonus bigint")
    pointer = spark.sql("SELECT file FROM ice.other.sales.metadata_log_entries ORDER BY timestamp DESC").first()[0]
    site.init()
    with catalog_of(site) as catalog:
        columns = "catalog_name, table_namespace, table_name, metadata_location, iceberg_type"
        insert = f"INSERT INTO iceberg_tables ({columns}) VALUES ('icelock', 'other', 'sales', ?, 'TABLE')"
        catalog.execute(insert, [pointer])
    site.metrics.append(METRICS)
    site.init()

    def result(*question):
        return site.export(*question)["export"]["result"]["rows"]

    assert result("total", "--by", "region") == [["north", "100"], ["south", "200"]]
    assert result("total", "--by", "day") == [["2024-05-01", "100"], ["2025-06-02", "200"]]
    assert result("sales", "--by", "year") == [["2024", "10"], ["2025", "10"]]
    assert result("unrewarded") == [["300"]]
