"""rtd as a data source of PySpark. It needs the extra `spark`, on driver and executors: see docs/spark.md."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

__all__ = ["register"]


def register(spark: "SparkSession") -> None:
    """Make `format("rtd")` known to a session, for reads, writes and streaming writes."""
    from rtd.spark.source import RtdDataSource

    spark.dataSource.register(RtdDataSource)
