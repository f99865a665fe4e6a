"""The typed lock, and the plan that is derived from it."""

import argparse
import copy
import json
import re

import pytest

from ebtorch.cli.common import load_unpinned_plan
from ebtorch.lock.pinning import pin_plan
from ebtorch.lock.storage import parse_lock, serialize_lock
from support import REPO

STORED = REPO / "tests/generator/stored"


@pytest.mark.parametrize("release", ["0644d5c", "be695d1"])
def test_stored_lock_round_trips_byte_for_byte(release):
    path = STORED / f"{release}.lock.json"
    # The only difference: loading redacts the token that 0644d5c stored in the URL of an index.
    expected = re.sub(rb"(_index_url.*/t/)[\w-]+", rb"\1****", path.read_bytes())
    assert serialize_lock(parse_lock(path.read_bytes(), path)) == expected


@pytest.mark.parametrize("entry", [{}, {"absent": "torch==2.2.0"}, {"needed_by": {}}, {"later_key": [1]}])
def test_empty_and_unknown_keys_round_trip(entry, tmp_path):
    document = {"format": 1, "modules": {"A/1": entry}}
    assert json.loads(serialize_lock(parse_lock(json.dumps(document).encode(), tmp_path))) == document


def test_pinning_does_not_modify_the_plan(maintainer):
    matrix_path = maintainer.write("ebtorch.yaml", (STORED / "ebtorch.yaml").read_bytes())
    maintainer.write("ebtorch.lock.json", (STORED / "be695d1.lock.json").read_bytes())
    plan, lock = load_unpinned_plan(argparse.Namespace(matrix=str(matrix_path), robot_paths=""))
    parameters = copy.deepcopy([build.parameters for build in plan.builds])
    pinned_plan, warnings = pin_plan(plan, lock)
    base, addon = pinned_plan.builds
    assert warnings == [] and addon.base is base and b"pip_wheels" in base.content
    assert [build.parameters for build in plan.builds] == parameters
