"""ebtorch schema: print the JSON Schema of the matrix."""

from __future__ import annotations

import argparse
from typing import Any

from ..matrix.schema import format_json_schema
from .common import add_command


def add_parser(subparsers: Any) -> None:
    add_command(subparsers, "schema", run, "print the JSON Schema of the matrix, for editors")


def run(arguments: argparse.Namespace) -> int:
    print(format_json_schema(), end="")
    return 0
