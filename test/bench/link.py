"""A TCP proxy on loopback that delays what it forwards, as a long line does."""

from __future__ import annotations

import queue
import socket
import threading
import time
from contextlib import suppress

CHUNK = 256 * 1024
# What may be under way in one direction: 16 MB, like a TCP window that fits the line.
WINDOW = 16 * 1024 * 1024


class Link:
    """Forwards its port to another. round_trip, in seconds, may be changed at any time."""

    def __init__(self, target_port: int) -> None:
        self.round_trip = 0.0
        self._target = ("127.0.0.1", target_port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection(self._target)
                for source, sink in ends, reversed(ends):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    line = Line()
                    threading.Thread(target=self._receive, args=(source, line), daemon=True).start()
                    threading.Thread(target=line.deliver, args=(sink,), daemon=True).start()

    def _receive(self, source: socket.socket, line: Line) -> None:
        with suppress(OSError):
            while data := source.recv(CHUNK):
                line.put(data, time.monotonic() + self.round_trip / 2)
        line.put(b"", 0)

    def __enter__(self) -> Link:
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


class Line:
    """The bytes that are under way in one direction. An empty chunk ends them."""

    def __init__(self) -> None:
        self._chunks: queue.SimpleQueue[tuple[bytes, float]] = queue.SimpleQueue()
        self._size = 0
        self._room = threading.Condition()

    def put(self, data: bytes, due: float) -> None:
        self._chunks.put((data, due))
        with self._room:
            self._size += len(data)
            self._room.wait_for(lambda: self._size < WINDOW)

    def deliver(self, sink: socket.socket) -> None:
        for data, due in iter(self._chunks.get, (b"", 0)):
            if (early := due - time.monotonic()) > 0:
                time.sleep(early)
            with suppress(OSError):
                sink.sendall(data)
            with self._room:
                self._size -= len(data)
                self._room.notify()
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)
