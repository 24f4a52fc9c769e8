"""One system's timed run of one workload, on two fresh servers."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from cluster import Server, differences, private_megabytes
from systems import MARKER, ROOMY, System
from workloads import Workload


class Lap(NamedTuple):
    seconds: float
    publisher_cpu: float
    subscriber_cpu: float
    publisher_megabytes: float = 0
    subscriber_megabytes: float = 0


@contextmanager
def memory_peaks(servers: list[Server]) -> Iterator[list[float]]:
    """The most private memory that one process of each server has been seen with."""
    peaks, done = [0.0] * len(servers), threading.Event()

    def watch() -> None:
        while servers and not done.wait(0.02):
            for index, server in enumerate(servers):
                peaks[index] = max(peaks[index], *map(private_megabytes, server.children()))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peaks
    finally:
        done.set()
        watcher.join()


def run(kind: type[System], workload: Workload, bindir: Path, watches_memory: bool = False) -> Lap:
    with Server(bindir, **ROOMY, **kind.settings) as publisher, Server(bindir, **ROOMY, **kind.settings) as subscriber:
        system = kind(publisher, subscriber)
        system.pub(workload.roles + MARKER + workload.schema + workload.rows)
        system.pub("VACUUM ANALYZE")
        system.sub(workload.roles + ("RESET ALL" if kind.creates_schema else MARKER + workload.schema))
        timed = system.subscribe
        if workload.changes:
            system.subscribe()
            system.flush()
            system.hold()
            if workload.on_subscriber:
                system.sub(workload.on_subscriber)
            system.sub("VACUUM ANALYZE")
            publisher.psql("SET synchronous_commit = off; SELECT setseed(0.5);" + workload.changes)
            timed = system.release
        system.pub("CHECKPOINT")
        system.sub("CHECKPOINT")
        before = (time.monotonic(), publisher.cpu_seconds(), subscriber.cpu_seconds())
        with memory_peaks([publisher, subscriber] if watches_memory else []) as peaks:
            timed()
            system.flush()
        after = (time.monotonic(), publisher.cpu_seconds(), subscriber.cpu_seconds())
        if wrong := differences(system.pub, system.sub):
            sys.exit(f"{kind.__name__} delivered wrong data: {wrong[0]}")
        return Lap(after[0] - before[0], after[1] - before[1], after[2] - before[2], *peaks)
