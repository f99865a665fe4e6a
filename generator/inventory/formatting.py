"""Format sizes, ages and tables for display."""

from __future__ import annotations

import time
from collections.abc import Sequence


def format_size(byte_count: float) -> str:
    size = byte_count
    for unit in "kB", "MB", "GB":
        size /= 1000
        if size < 999.95 or unit == "GB":
            break
    return f"{size:.1f} {unit}"


def format_age(timestamp: float) -> str:
    seconds = time.time() - timestamp
    for unit, unit_seconds in ("day", 86400), ("hour", 3600), ("minute", 60):
        if (count := int(seconds // unit_seconds)) > 0:
            return f"{count} {unit}s ago" if count > 1 else f"1 {unit} ago"
    return "just now"


def format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows)
