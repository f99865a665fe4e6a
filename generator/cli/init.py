"""ebtorch init: write a starter matrix and its JSON Schema."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from ..easyconfigs.writing import transaction
from ..errors import InputError
from ..matrix import loader, schema
from .common import DEFAULT_MATRIX, add_command, lock_output_directory


def add_parser(subparsers: Any) -> None:
    parser = add_command(subparsers, "init", run, "write a starter matrix and its JSON Schema")
    parser.add_argument(
        "--matrix", metavar="FILE", type=Path, default=DEFAULT_MATRIX, help="the file to create (default: %(default)s)"
    )


def run(arguments: argparse.Namespace) -> int:
    path: Path = arguments.matrix
    with lock_output_directory(path.parent):
        if path.exists() or path.is_symlink():
            raise InputError("this file exists already; name another with --matrix", path)
        schema_path = path.with_name("ebtorch.schema.json")
        files = {path: (loader.DATA_DIRECTORY / "starter.yaml").read_bytes()}
        if not schema_path.exists():
            files[schema_path] = schema.format_json_schema().encode()
        transaction.apply_changes(list(transaction.compare_files(files)))
    print(f"Wrote {' and '.join(map(str, files))}. Edit the matrix, then run 'ebtorch generate'.")
    return 0
