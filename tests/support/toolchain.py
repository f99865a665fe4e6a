"""A stub for foss/2023a: upstream's module names over the system's GCC, and real Python packages.

GCC takes too long to build, but eb accepts module files in its place. The versions are those of upstream's easyconfigs.
"""

import re
import sys
from pathlib import Path

from easybuild.easyblocks.python import SITECUSTOMIZE

from . import REPO, WORK, build_once, run

CORE = "GCCcore-12.3.0"
PYTHON, BUNDLE, SCIPY = f"Python/3.11.3-{CORE}", f"Python-bundle-PyPI/2023.06-{CORE}", "SciPy-bundle/2023.07-gfbf-2023a"
GCC, MPI, BLAS, FFTW = "GCC/12.3.0", "OpenMPI/4.1.5-GCC-12.3.0", "FlexiBLAS/3.3.1-GCC-12.3.0", "FFTW/3.3.10-GCC-12.3.0"
SITE = "lib/python3.11/site-packages"
# Each module, and those that it loads.
MODULES = {
    "GCCcore/12.3.0": [],
    f"binutils/2.40-{CORE}": ["GCCcore/12.3.0"],
    GCC: ["GCCcore/12.3.0", f"binutils/2.40-{CORE}"],
    MPI: [GCC],
    BLAS: [GCC],
    FFTW: [GCC],
    "gompi/2023a": [GCC, MPI],
    "gfbf/2023a": [GCC, BLAS, FFTW],
    "FFTW.MPI/3.3.10-gompi-2023a": ["gompi/2023a", FFTW],
    "ScaLAPACK/2.2.0-gompi-2023a-fb": ["gompi/2023a", BLAS],
    "foss/2023a": [GCC, MPI, BLAS, FFTW, "FFTW.MPI/3.3.10-gompi-2023a", "ScaLAPACK/2.2.0-gompi-2023a-fb"],
    PYTHON: ["GCCcore/12.3.0"],
    BUNDLE: [PYTHON],
    SCIPY: ["gfbf/2023a", PYTHON, BUNDLE],
    "networkx/3.1-gfbf-2023a": [SCIPY],
    f"Pillow/10.0.0-{CORE}": [PYTHON],
    f"tqdm/4.66.1-{CORE}": [PYTHON],
    f"Ninja/1.11.1-{CORE}": [],
    f"patchelf/0.18.0-{CORE}": [],
    "CUDA/13.0.2": [],
}
PACKAGES = {
    "Python": "flit_core==3.9.0 wheel==0.40.0 setuptools==67.7.2 tomli==2.0.1 packaging==23.1 typing_extensions==4.6.3 "
    "setuptools_scm==7.1.0 pip==23.1.2",
    "Python-bundle-PyPI": "filelock==3.12.2 MarkupSafe==2.1.3 Jinja2==3.1.2 fsspec==2023.6.0 attrs==23.1.0 idna==3.4 "
    "certifi==2023.5.7 urllib3==1.26.16 charset-normalizer==3.1.0 requests==2.31.0",
    "SciPy-bundle": "numpy==1.25.1 mpmath==1.3.0",
    "networkx": "networkx==3.1",
    "Pillow": "Pillow==10.0.0",
    "tqdm": "tqdm==4.66.1",
}


def get_module_path():
    """Return the directory for MODULEPATH."""
    return build_once(WORK / "foss-2023a", _build_toolchain) / "modules"


def write_module_hierarchy(tree):
    """Write the same modules to `tree`, with the names of HierarchicalMNS."""
    core, gcc, mpi = "Compiler/GCCcore/12.3.0", "Compiler/GCC/12.3.0", "MPI/GCC/12.3.0/OpenMPI/4.1.5"
    levels = {CORE: core, "GCC-12.3.0": gcc, "gfbf-2023a": gcc, "gompi-2023a": mpi}
    module_path_extensions = {"GCCcore": core, "GCC": gcc, "OpenMPI": mpi}
    for module in MODULES:
        level = next((directory for suffix, directory in levels.items() if suffix in module), "Core")
        text = (get_module_path() / f"{module}.lua").read_text()
        lines = [line for line in text.splitlines() if not (level != "Core" and line.startswith('depends_on("GCC'))]
        if module.partition("/")[0] in module_path_extensions:
            directory = tree / module_path_extensions[module.partition("/")[0]]
            directory.mkdir(parents=True, exist_ok=True)
            lines.append(f'prepend_path("MODULEPATH", "{directory}")')
        suffix_pattern = re.compile("|".join(f"-{suffix}" for suffix in levels))
        path = tree / level / f"{suffix_pattern.sub('', module)}.lua"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(suffix_pattern.sub("", "\n".join(lines)) + "\n")


def _build_toolchain(directory):
    conda = directory / "python"
    run([sys.executable, REPO / "tools/conda_install.py", conda, "python=3.11.3", "ninja=1.11.1", "patchelf"])
    (conda / SITE / "sitecustomize.py").write_text(SITECUSTOMIZE)
    roots = {name: Path("/usr") for name in ("GCCcore", "binutils", "GCC")} | {"Python": conda}
    for module, dependencies in MODULES.items():
        name, version = module.split("/")
        root = roots.get(name, directory / "software" / name)
        if name not in roots:
            for part in "bin", "lib", "include":
                (root / part).mkdir(parents=True)
        lines = [f'depends_on("{dependency}")' for dependency in dependencies]
        variable = name.upper().replace("-", "MIN").replace(".", "")
        lines += [f'setenv("EBROOT{variable}", "{root}")', f'setenv("EBVERSION{variable}", "{version.split("-")[0]}")']
        if root != Path("/usr"):
            lines.append(f'prepend_path("PATH", "{root}/bin")')
        if name in PACKAGES:
            pip = [
                sys.executable,
                "-m",
                "pip",
                "--python",
                conda / "bin/python",
                "install",
                "--no-deps",
                "--no-compile",
            ]
            run([*pip, "--prefix", root, *PACKAGES[name].split()])
            if name != "Python":
                lines.append(f'prepend_path("PYTHONPATH", "{root / SITE}")')
        if name == "CUDA":
            lines.append(f'prepend_path("LD_LIBRARY_PATH", "{root}/lib")')
        path = directory / "modules" / f"{module}.lua"
        path.parent.mkdir(parents=True)
        path.write_text("\n".join(lines) + "\n")
    # eb only checks that these exist.
    for program in "FlexiBLAS/bin/flexiblas", "CUDA/bin/cuobjdump":
        (directory / "software" / program).symlink_to("/bin/true")
    # Move them out of Python's bin/, so that only their own modules provide them.
    for name in "Ninja", "patchelf":
        (conda / "bin" / name.lower()).rename(conda / "bin" / f".{name}")
        (directory / "software" / name / "bin" / name.lower()).symlink_to(conda / "bin" / f".{name}")
