"""Throwaway PostgreSQL servers on loopback, and a minimal libpq client."""

from __future__ import annotations

import ctypes
import ctypes.util
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

_pq = ctypes.CDLL(ctypes.util.find_library("pq"))
_handle, _int, _text = ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p
for _name, _result, _arguments in [
    ("PQconnectdb", _handle, [_text]),
    ("PQstatus", _int, [_handle]),
    ("PQerrorMessage", _text, [_handle]),
    ("PQfinish", None, [_handle]),
    ("PQexec", _handle, [_handle, _text]),
    ("PQresultStatus", _int, [_handle]),
    ("PQntuples", _int, [_handle]),
    ("PQnfields", _int, [_handle]),
    ("PQgetvalue", _text, [_handle, _int, _int]),
    ("PQclear", None, [_handle]),
]:
    getattr(_pq, _name).restype, getattr(_pq, _name).argtypes = _result, _arguments

# PostgreSQL refuses to run as root.
_AS_OWNER = {"user": "postgres", "group": "postgres"} if os.geteuid() == 0 else {}

SETTINGS = {
    "listen_addresses": "127.0.0.1",
    "unix_socket_directories": "",
    "wal_level": "logical",
    "max_worker_processes": "32",
    "max_replication_slots": "32",
    "max_wal_senders": "32",
    "wal_retrieve_retry_interval": "100ms",
}


class SqlError(Exception):
    pass


class Connection:
    def __init__(self, dsn: str) -> None:
        quiet = " options='-c client_min_messages=error' client_encoding=UTF8"
        self._conn = _pq.PQconnectdb((dsn + quiet).encode())
        if _pq.PQstatus(self._conn) != 0:
            raise SqlError(_pq.PQerrorMessage(self._conn).decode())

    def rows(self, sql: str) -> list[tuple[str, ...]]:
        result = _pq.PQexec(self._conn, sql.encode())
        try:
            if _pq.PQresultStatus(result) not in (1, 2):
                raise SqlError(_pq.PQerrorMessage(self._conn).decode().strip())
            columns = range(_pq.PQnfields(result))
            return [
                tuple(_pq.PQgetvalue(result, row, column).decode() for column in columns)
                for row in range(_pq.PQntuples(result))
            ]
        finally:
            _pq.PQclear(result)

    def __call__(self, sql: str) -> str | None:
        """Run sql and return the first value, if there is one."""
        rows = self.rows(sql)
        return rows[0][0] if rows else None

    def __del__(self) -> None:
        _pq.PQfinish(self._conn)


def wait_until(what: str, holds: Callable[[], object], seconds: float = 120, step: float = 0.01) -> None:
    deadline = time.monotonic() + seconds
    while not holds():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(step)


def timed(action: Callable[[], object]) -> float:
    began = time.monotonic()
    action()
    return time.monotonic() - began


def judge(goals: dict[str, bool], must_meet: bool) -> None:
    for goal, met in goals.items():
        print(f"{'met' if met else 'missed':6} {goal}")
    sys.exit(must_meet and not all(goals.values()))


class Server:
    """A fresh server from bindir; as a context manager it is removed on exit."""

    def __init__(self, bindir: Path, **settings: str) -> None:
        self.bindir = bindir
        self.home = Path(tempfile.mkdtemp(prefix="rig-"))
        self.data, self.log = self.home / "data", self.home / "log"
        if _AS_OWNER:
            shutil.chown(self.home, **_AS_OWNER)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.run("initdb", "-D", self.data, "-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C", "-N")
        if "output_plugin_libraries" not in (self.data / "postgresql.conf").read_text():
            settings.pop("output_plugin_libraries", None)  # older minor releases lack it
        self.configure(**{**SETTINGS, "port": str(self.port), **settings})
        self.start()

    def configure(self, **settings: str) -> None:
        with open(self.data / "postgresql.conf", "a") as conf:
            conf.writelines(f"{name} = '{value}'\n" for name, value in settings.items())

    def run(self, program: str, *arguments: object, stdin: str | None = None, check: bool = True) -> str:
        command = [str(self.bindir / program), *map(str, arguments)]
        done = subprocess.run(command, input=stdin, capture_output=True, text=True, cwd=self.home, **_AS_OWNER)
        if check and done.returncode:
            raise SqlError(f"{program}: {done.stderr.strip()[-600:]}")
        return done.stdout

    def dsn(self, database: str = "postgres") -> str:
        return f"host=127.0.0.1 port={self.port} user=postgres dbname={database}"

    def uri(self) -> str:
        return f"postgres://postgres@127.0.0.1:{self.port}/postgres"

    def connect(self, database: str = "postgres") -> Connection:
        return Connection(self.dsn(database))

    def psql(self, script: str, database: str = "postgres") -> str:
        return self.run("psql", "-XqAt", "-v", "ON_ERROR_STOP=1", self.dsn(database), stdin=script)

    def start(self) -> None:
        self.run("pg_ctl", "-D", self.data, "-l", self.log, "-w", "start")

    def stop(self, mode: str = "fast") -> None:
        self.run("pg_ctl", "-D", self.data, "-m", mode, "-w", "stop", check=False)

    def pid(self) -> int:
        return int((self.data / "postmaster.pid").read_text().split()[0])

    def children(self) -> list[str]:
        return Path(f"/proc/{self.pid()}/task/{self.pid()}/children").read_text().split()

    def cpu_seconds(self) -> float:
        """CPU used so far by the postmaster and all its children, living or reaped."""
        ticks = 0
        for pid in [self.pid(), *self.children()]:
            try:
                ticks += sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]))
            except (FileNotFoundError, ProcessLookupError):
                pass
        return ticks / os.sysconf("SC_CLK_TCK")

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop("immediate")
        shutil.rmtree(self.home, ignore_errors=True)


def private_megabytes(pid: str) -> float:
    """Zero for a process that has ended."""
    try:
        return sum(map(int, re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()))) / 1024
    except (FileNotFoundError, ProcessLookupError):
        return 0


def bindir_of(pg_config: str) -> Path:
    return Path(subprocess.check_output([pg_config, "--bindir"], text=True).strip())


def contents(db: Connection) -> dict[str, str]:
    """The row count and digest of every user table."""
    return dict(db.rows((Path(__file__).parent.parent / "lib" / "contents.sql").read_text()))


def differences(publisher: Connection, subscriber: Connection) -> list[str]:
    wanted, found = contents(publisher), contents(subscriber)
    return [
        f"{table}: publisher {wanted.get(table)}; subscriber {found.get(table)}"
        for table in sorted(wanted.keys() | found.keys())
        if wanted.get(table) != found.get(table)
    ]


# Let `timeout` and friends unwind the with-blocks, so that no server is left running.
signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
