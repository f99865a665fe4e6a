"""A package, or the data under sys.prefix, that is split across several directories."""

import sys

import pytest

from support import run, stack
from support.launcher import PACKAGE

TRY_IMPORTS = """
import importlib, runpy, sys
runpy.run_path(sys.argv[1])["install_finder"]()
sys.path += sys.argv[2].split(":")
for name in sys.argv[3:]:
    try:
        print(importlib.import_module(name).__name__)
    except ImportError:
        pass
"""


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({"a": "p/__init__ p/a"}, {"b": "p/__init__ p/b"}, "p.a p.b"),
        ({"a": "p/a"}, {"b": "p/__init__=1 p/b"}, "p.a p.b"),
        ({"a": "p/__init__=1 p/a"}, {"b": "p/b"}, "p.a p.b"),
        ({"a": "p/__init__ p/q/__init__ p/q/a"}, {"b": "p/__init__ p/q/__init__ p/q/b"}, "p.q.a p.q.b"),
        # An upgrade has dropped a module.
        ({"A.x": "p/__init__ p/a"}, {"a_x": "p/__init__ p/a p/b"}, "p.a"),
        ({"a": "p/__init__ p/q/__init__ p/q/a"}, {"a": "p/q/__init__ p/q/b", "b": "p/__init__ p/b"}, "p.b p.q.a"),
        # Conflicting distributions, such as triton and pytorch-triton.
        ({"a": "p/__init__=1 p/a p/q/__init__"}, {"b": "p/__init__=2 p/b p/q/__init__ p/q/b"}, "p.a"),
    ],
)
def test_parts_of_a_split_package_are_merged(tmp_path, first, second, expected):
    directories = [tmp_path / name / "site-packages" for name in ("first", "second")]
    for directory, distributions in zip(directories, (first, second), strict=True):
        for name, listing in distributions.items():
            modules = dict(entry.partition("=")[::2] for entry in listing.split())
            files = {f"{module}.py": text for module, text in modules.items()}
            for path, text in {**files, f"{name}-1.dist-info/RECORD": ",,\n".join([*files, ""])}.items():
                (directory / path).parent.mkdir(parents=True, exist_ok=True)
                (directory / path).write_text(text)
    hook, path = PACKAGE / "startup/split_packages.py", ":".join(map(str, directories))
    assert (
        run([sys.executable, "-ISc", TRY_IMPORTS, hook, path, "p.a", "p.b", "p.q.a", "p.q.b"]).stdout.split()
        == expected.split()
    )


@pytest.mark.slow
def test_addons_and_user_packages_merge_as_in_one_directory(shared, tmp_path):
    user = stack.get_site(shared).create_user(tmp_path)
    stack.write_vendor_wheel(tmp_path / "wheels", "fft")
    stack.write_vendor_wheel(tmp_path / "wheels", "blas", "2.0")
    (tmp_path / "probe.py").write_text(
        "import pathlib, pkgutil, sys, vendor\n"
        "print(*sorted(found.name for found in pkgutil.walk_packages(vendor.__path__, 'vendor.') if not found.ispkg))\n"
        "print(*sorted(f'{path.name}={path.read_text()}' for path in pathlib.Path(sys.prefix).glob('share/vendor/*')))"
    )
    script = """
        module load Blas Dnn; python probe.py; pip -q install fft blas==2.0 2>/dev/null
        python probe.py; singularity_exec $SIF python probe.py; EBTORCH_USER_DIR=$PWD/other python probe.py
    """
    before = ["vendor.blas.only_1 vendor.dnn.only_1", "blas=1.0 dnn=1.0"]
    after = ["vendor.blas.only_2 vendor.dnn.only_1 vendor.fft.only_1", "blas=2.0 dnn=1.0 fft=1.0"]
    assert user.get_output_lines(script) == [*before, *after, *after, *before]
