"""What a Spark session offers, through its public interface, and a limit on the wait for a job."""

import os
import re
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from fractions import Fraction
from functools import partial
from typing import Any, TypeVar

from pyspark import RDD, SparkContext
from pyspark.sql import SparkSession

from flatgrad.errors import ConfigurationError
from flatgrad.spark.partitions import SerializedPartitions

T = TypeVar("T")

_THREAD_PROPERTIES = ("spark.jobGroup.id", "spark.job.description", "spark.job.tags", "spark.scheduler.pool")


def is_connect(session_or_frame: Any) -> bool:
    return type(session_or_frame).__module__.startswith("pyspark.sql.connect")


def session_of(data: RDD | SerializedPartitions) -> SparkSession:
    return data.frame.sparkSession if isinstance(data, SerializedPartitions) else SparkSession(data.context)


def context_of(session: SparkSession) -> SparkContext | None:
    return None if is_connect(session) else session.sparkContext


def _setting(session: SparkSession, name: str) -> str:
    """Empty if it is not set, or if a Spark Connect service does not tell."""
    try:
        return session.conf.get(name, None) or ""
    except Exception:  # each service has an error class of its own
        return ""


def _number(session: SparkSession, name: str) -> Fraction:
    """Exact, since a task may take a share of a core or a GPU, and in floats 1 // 0.1 is 9."""
    return Fraction(_setting(session, f"spark.{name}") or 0)


def require_barrier_mode(session: SparkSession) -> None:
    """Spark itself would refuse only the first training segment, after all the data has been loaded."""

    def is_on(name: str) -> bool:
        return _setting(session, f"spark.dynamicAllocation.{name}").strip().lower() == "true"

    is_local = re.fullmatch(r"local(\[.*)?", _setting(session, "spark.master"))  # which ignores the setting
    if is_on("enabled") and (is_on("testing") or not is_local):
        raise ConfigurationError(
            "Gradient sharing needs Spark's barrier mode, which Spark refuses under dynamic allocation. Start the "
            "session with spark.dynamicAllocation.enabled=false, or use parameter averaging."
        )


def fixed_slots(session: SparkSession) -> int | None:
    """How many tasks a local master can run at once. A real cluster may grow, so there it is None."""
    master, cpus = _setting(session, "spark.master"), _number(session, "task.cpus") or 1
    if match := re.fullmatch(r"local-cluster\[\s*(\d+)\s*,\s*(\d+).*", master):
        return int(match[1]) * (int(match[2]) // cpus)
    if match := re.fullmatch(r"local(?:\[(\d+)\s*(?:,.*)?\])?", master):
        return int(match[1] or 1) // cpus
    return None


def task_slots(session: SparkSession) -> int:
    """How many tasks the executors can run at once. PySpark does not say, so it follows from the settings."""
    number = partial(_number, session)
    if slots := fixed_slots(session):
        return slots
    cores, executor_cores, task_cores = (
        _default_parallelism(session),
        number("executor.cores"),
        number("task.cpus") or 1,
    )
    if number("default.parallelism"):  # which then hides the number of cores
        is_local = _setting(session, "spark.master").startswith("local")
        configured = number("cores.max") or number("executor.instances") * (executor_cores or 1)
        cores = (os.cpu_count() if is_local else int(configured)) or cores
    if not executor_cores or _setting(session, "spark.master").startswith("local"):
        return max(1, int(cores // task_cores))
    per_executor = executor_cores // task_cores
    if task_gpus := number("task.resource.gpu.amount"):
        per_executor = min(per_executor, int(number("executor.resource.gpu.amount") / task_gpus))
    return max(1, int(cores // executor_cores * per_executor))


def _default_parallelism(session: SparkSession) -> int:
    if context := context_of(session):
        return context.defaultParallelism
    return session.range(1 << 17).selectExpr("spark_partition_id() as part").selectExpr("max(part) + 1").first()[0]


def within(seconds: float, session: SparkSession, action: Callable[[], T]) -> T:
    """The result of a Spark action, or a `TimeoutError`. Spark itself waits for free slots without end."""
    tag, context, result = f"flatgrad-{uuid.uuid4().hex}", context_of(session), Future[T]()
    # These are the calling thread's. PySpark's own way to pass them on differs from version to version.
    properties = {name: context.getLocalProperty(name) for name in _THREAD_PROPERTIES} if context else {}
    tags = [tag] if context else [tag, *session.getTags()]

    def run() -> None:
        try:
            if context:
                for name, value in properties.items():
                    context.setLocalProperty(name, value)
            for name in tags:
                (context.addJobTag if context else session.addTag)(name)
            result.set_result(action())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        return result.result(seconds)
    finally:
        if not result.done():  # also after Ctrl-C
            (context.cancelJobsWithTag if context else session.interruptTag)(tag)
