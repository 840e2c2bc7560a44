import os
import shutil

import pytest

QUICK_JVM = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"


@pytest.fixture(scope="session")
def spark():
    """A cluster on loopback with two executor processes of one core each."""
    pytest.importorskip("pyspark", reason="PySpark is not installed")
    if not (shutil.which("java") or os.environ.get("JAVA_HOME")):
        pytest.skip("Java is not installed")
    from benchmarks.spark_cluster import local_cluster

    settings = {
        "spark.sql.execution.arrow.maxRecordsPerBatch": "25",  # several chunks in a partition, even of small data
        "spark.shuffle.io.maxRetries": "0",  # a killed executor does not come back
        "spark.driver.extraJavaOptions": QUICK_JVM,
        "spark.executor.extraJavaOptions": QUICK_JVM,
    }
    with local_cluster(1024, settings) as session:
        yield session


@pytest.fixture(scope="session")
def make_frame(spark):
    """A DataFrame from arrays by column name. Each row's values become a flat array, unless they are one number."""
    import pyarrow as pa

    def make(**columns):
        flat = {name: a if a.ndim == 1 else list(a.reshape(len(a), -1)) for name, a in columns.items()}
        return spark.createDataFrame(pa.table(flat))

    return make
