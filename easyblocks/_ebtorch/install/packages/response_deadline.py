"""Limit the duration of an HTTP response. A socket's timeout restarts with every byte that arrives."""

from __future__ import annotations

import http.client
import io
import socket
import time
from typing import Any

# After its first byte, a response must deliver this many bytes in each span, and end within the maximum.
MIN_BYTES_PER_SPAN, SPAN_SECONDS = 20_000, 20.0
MAX_RESPONSE_SECONDS = 6 * 3600


class DeadlineResponse(http.client.HTTPResponse):
    """A `response_class` for a connection. The limits also apply to the headers."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fp = io.BufferedReader(_DeadlineReader(self.fp.detach()))


class _DeadlineReader(io.RawIOBase):
    def __init__(self, source: Any) -> None:
        self._source, self._span_byte_count = source, 0
        self._start_time = time.monotonic()
        self._span_start_time: float | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count: int = self._source.readinto(buffer)
        now = time.monotonic()
        self._span_byte_count += count
        if self._span_start_time is None or self._span_byte_count >= MIN_BYTES_PER_SPAN:
            self._span_start_time, self._span_byte_count = now, 0
        if count and (now - self._span_start_time > SPAN_SECONDS or now - self._start_time > MAX_RESPONSE_SECONDS):
            raise socket.timeout("timed out, because the answer comes too slowly")
        return count

    def close(self) -> None:
        self._source.close()
        super().close()
