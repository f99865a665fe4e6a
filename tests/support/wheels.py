"""Minimal wheels. The stub torch has only its version, its build attributes and a matrix product."""

import shutil
import zipfile

STUB_TORCH_CODE = """
import types

__version__ = {version!r}
version = types.SimpleNamespace(cuda={cuda!r}, hip={hip!r})
cuda = types.SimpleNamespace(is_available=lambda: False)


class Tensor(list):
    def __matmul__(self, other):
        return Tensor([sum(a * b for a, b in zip(row, column)) for column in zip(*other)] for row in self)

    def sum(self):
        return types.SimpleNamespace(item=lambda: float(sum(map(sum, self))))


def ones(rows, columns, device="cpu"):
    return Tensor([1] * columns for _ in range(rows))
"""
# Each console script prints the package's version, the Python that runs it, and its arguments.
MAIN = """

def main():
    import sys

    print(__version__, sys.executable, *sys.argv[1:])
"""


def write_wheel(directory, name, version, *, code=None, requires=(), scripts=(), extra_files=None):
    directory.mkdir(parents=True, exist_ok=True)
    info = f"{name}-{version}.dist-info"
    files = {
        f"{name}/__init__.py": (code or f"__version__ = {version!r}\n") + MAIN,
        f"{name}/late.py": "VALUE = 'late'\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        + "".join(f"Requires-Dist: {line}\n" for line in requires),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": "[console_scripts]\n" + "".join(f"{script} = {name}:main\n" for script in scripts),
    }
    files |= extra_files or {}
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    path = directory / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for member, text in files.items():
            archive.writestr(member, text)
    return path


def write_stub_torch(directory, version, *, cuda=None, hip=None, requires=()):
    code = STUB_TORCH_CODE.format(version=version, cuda=cuda, hip=hip)
    return write_wheel(directory, "torch", version, code=code, requires=requires, scripts=["torchrun"])


def fill_indexes(pytorch, pypi):
    """Fill two directories, for index.py: one like PyTorch's index for ROCm 5.6, and one like PyPI."""
    requirements = ["typing-extensions>=4.8.0", "jinja2", "pytorch-triton-rocm==2.2.0"]
    write_stub_torch(pytorch, "2.2.0+rocm5.6", hip="5.6.31061-8c743ae5d", requires=requirements)
    write_wheel(pytorch, "torchvision", "0.17.0+rocm5.6", requires=["torch==2.2.0", "numpy"])
    write_wheel(pytorch, "torchaudio", "2.2.0+rocm5.6", requires=["torch==2.2.0"])
    write_wheel(pytorch, "pytorch_triton_rocm", "2.2.0")
    # PyTorch's index has old copies of torch's dependencies. Two of these spell their names differently from torch.
    for name, old, new in (
        ("typing_extensions", "4.8.0", "4.9.0"),
        ("Jinja2", "3.1.2", "3.1.3"),
        ("numpy", "1.26.3", "1.26.4"),
    ):
        write_wheel(pypi, name, new)
        shutil.copy(write_wheel(pypi, name, old), pytorch)
    write_wheel(pypi, "numpy", "2.1.0")
    write_wheel(pypi, "ninja", "1.0")
    write_wheel(pypi, "lightning", "2.2.0", requires=["torch>=1.13", "numpy"])
    for version in "2.2.0", "2.13.0":
        write_stub_torch(pypi, version, cuda="12.1")
    write_wheel(pypi, "torchvision", "0.17.0", requires=["torch==2.2.0"])
    # Anyone can register an unused name on PyPI (dependency confusion).
    for version in "2.2.0", "99.0":
        write_wheel(pypi, "pytorch_triton_rocm", version, code="raise ImportError('an impostor')\n")
