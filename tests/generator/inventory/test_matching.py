import functools
import random

import pytest

from ebtorch.errors import InputError
from ebtorch.inventory.matching import PackageQuery
from support import install_tool, run


def is_match(requirement, kind, name, version, **extra_fields):
    return bool(
        PackageQuery(requirement).filter_packages([{"type": kind, "name": name, "version": version, **extra_fields}])
    )


@pytest.mark.parametrize(
    ("package", "matching", "non_matching"),
    [
        (
            "pypi torch 2.5.1+cu124",
            "torch|Torch < 2.6|torch==2.5.1|torch=2.5.*|torch~=2.4|torch[a]>=2,!=2.6|tor*",
            "torch>2.5.1|torch==2.5.1+cpu|torch~=2.4.0|torch!=2.*|torc|torchvision",
        ),
        ("pypi torch 2.6.0a0+df5bbc09d1.nv24.12", "torch<2.6|torch<2.6.0|torch==2.6.*", "torch>=2.6"),
        ("pypi torch 2.10.0", "torch>2.9|torch==2.10", "torch<2.6|torch==2.1.*"),
        ("pypi typing-extensions 4.9.0", "typing_extensions|Typing.Extensions<=v4.9", "typingextensions"),
        ("conda openssl 1.1.1q", "openssl<1.1.1w|openssl<3|openssl==1.1.1*", "openssl<1.1.1k"),
        (
            "deb libstdc++6 12.2.0-14",
            "libstdc++6<13|libstdc++6==12.2.0|libstdc++6<12.2.0-14+deb12u1",
            "libstdc++6>12.2.0",
        ),
        (
            "deb zlib1g 1:1.2.13.dfsg-1",
            "zlib1g<1.3|zlib1g==1.2.13|zlib1g==1.2.*|zlib1g<2:1",
            "zlib1g<1:1.2.13.dfsg-1|zlib1g<0:9",
        ),
        (
            "rpm openssl-libs 1:3.0.7-27.el9",
            "openssl-libs<3.0.7-28.el9|openssl-libs<=3.0.7",
            "openssl-libs<1:3.0.7-6.el9",
        ),
    ],
)
def test_requirements(package, matching, non_matching):
    assert [
        text for text in f"{matching}|{non_matching}".split("|") if is_match(text, *package.split())
    ] == matching.split("|")


def test_distribution_source_name_matches_its_binary_packages():
    package = functools.partial(
        is_match, kind="deb", name="libgcc", version="9", source="gcc-12", source_version="12.2"
    )
    assert [package(text) for text in ("gcc-12>=12", "gcc-12<12", "libgcc<12", "gcc")] == [True, False, True, False]


@pytest.mark.parametrize("text", ["", "torch 2.6", "torch<", "torch<2.*", "torch~=2", "torch<2,", "<2", "a@b", "a; b"])
def test_bad_requirements(text):
    with pytest.raises(InputError, match="is no requirement"):
        PackageQuery(text)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["deb", "rpm"])
def test_versions_are_ordered_as_the_real_tool_orders_them(kind):
    random_generator = random.Random(0)
    pieces = ["0", "1", "2", "10", "01", ".", ".", "~", "+", "a", "rc", "B"]
    if kind == "rpm":
        pieces.append("^")

    def make_version_part():
        return random_generator.choice("12") + "".join(
            random_generator.choices(pieces, k=random_generator.randrange(4))
        )

    pairs = [
        [f"{random_generator.choice('1112')}:{start or make_version_part()}-{make_version_part()}" for _ in "ab"]
        for start in ["", "1"] * 150
    ]
    if kind == "deb":
        script = "".join(
            f"dpkg --compare-versions {left} lt {right} && echo true || echo false\n" for left, right in pairs
        )
        tool_output = run(["sh"], input=script).stdout
    else:
        install_tool("need_debian_packages rpm")
        script = "".join(f'print(tostring(rpm.ver("{left}") < rpm.ver("{right}")) .. " ") ' for left, right in pairs)
        tool_output = run(["rpm", "--eval", f"%{{lua: {script}}}"]).stdout
    assert [str(is_match(f"a<{right}", kind, "a", left)).lower() for left, right in pairs] == tool_output.split()
