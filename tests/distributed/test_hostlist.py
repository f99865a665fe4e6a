"""get-master's parsing of Slurm host lists."""

import pytest
from easybuild.easyblocks.generic._ebtorch.distributed.hostlist import get_first_host
from easybuild.easyblocks.generic._ebtorch.model.errors import CommandError
from hypothesis import given, settings
from hypothesis import strategies as st

from support import run

NUMBER = st.tuples(st.integers(0, 120), st.integers(0, 3), st.integers(0, 4))
RANGE = NUMBER.map(lambda n: f"{n[0]:0{n[2]}}" + (f"-{n[0] + n[1]:0{n[2]}}" if n[1] else ""))
BRACKET = st.lists(RANGE, min_size=1, max_size=3).map(lambda ranges: f"[{','.join(ranges)}]")
NAME = st.from_regex(r"[a-zA-Z][a-z0-9_.-]{0,5}", fullmatch=True)
ENTRY = NAME | st.lists(st.tuples(NAME, BRACKET).map("".join), min_size=1, max_size=3).map("".join)
HOSTLIST = st.builds(str.join, st.sampled_from([",", " ", ",,"]), st.lists(ENTRY, min_size=1, max_size=4))


@pytest.fixture(scope="module")
def run_scontrol(tmp_path_factory):
    configuration = tmp_path_factory.mktemp("slurm") / "slurm.conf"
    configuration.write_text("ClusterName=test\nSlurmctldHost=localhost\n")
    return lambda *arguments: run(["env", f"SLURM_CONF={configuration}", "scontrol", *arguments]).stdout


@pytest.mark.slow
@settings(max_examples=150)
@given(hostlist=HOSTLIST)
def test_agrees_with_scontrol(run_scontrol, hostlist):
    assert [get_first_host(hostlist)] == run_scontrol("show", "hostnames", hostlist).split()[:1]


@pytest.mark.parametrize(
    ("hostlist", "expected"),
    [
        ("r[1-2]n[01-04]", "r1n01"),
        ("nid[005,001-002],x", "nid005"),
        (",a b", "a"),
        ("[7-9]", "7"),
        ("n[1-2]-ib", "n1-ib"),
    ],
)
def test_known_lists(hostlist, expected):
    assert get_first_host(hostlist) == expected


@pytest.mark.parametrize("text", ["", ",", "n[1-2", "n1]", "n[]", "n[a-b]", "n[1-]", "n[[1]]", "a,n[1"])
def test_invalid_list_is_rejected(text):
    with pytest.raises(CommandError) as error:
        get_first_host(text)
    assert error.value.status == 1 and f"'{text}' is not a Slurm host list" in str(error.value)


@settings(max_examples=30)
@given(name=st.text("a$`(){}*?;&|<>#~!\\'\"", min_size=1, max_size=10))
def test_shell_metacharacters_in_a_name_are_literal(name):
    assert get_first_host(f"{name}[3-4]{name}[5]") == f"{name}3{name}5"
