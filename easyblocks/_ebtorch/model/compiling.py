"""The rules for building packages against a module's torch, shared by the pip guard, the easyblocks and `lock`."""

import re
from typing import Callable, Collection

from .names import canonicalize_name
from .urls import REDACTED

# These come from one build of PyTorch, and are compatible only with each other.
TORCH_FAMILY = re.compile(r"torch|torchvision|torchaudio|(pytorch-)?triton(-rocm|-xpu)?")
# torch requires it from ROCm 7.14 on, and it is published only as an sdist.
ROCM_SDK = "rocm"
# Matches the name of one of torch's libraries in the string table of an ELF file that is linked to it.
TORCH_LIBRARY = rb"\0lib(torch|c10)\w*\.so\0"
GPU_ARCH_VARIABLES = ("TORCH_CUDA_ARCH_LIST", "PYTORCH_ROCM_ARCH")
# The module sets these for a user's pip.
GPU_TARGETS_VARIABLE = "EBTORCH_GPU_TARGETS"
TORCH_INDEX_VARIABLE = "EBTORCH_TORCH_INDEX_URL"
# pip's global configuration, in the order in which it reads the files.
HOST_CONFIG_FILES = ("/etc/xdg/pip/pip.conf", "/etc/pip.conf")
# Set while pip installs into a layer.
IN_LAYER_VARIABLE = "_EBTORCH_IN_LAYER"


def parse_exact_pins(requirements: "list[str]") -> "dict[str, str]":
    """Return each `==` requirement, without its extras, by canonical name."""
    matches = (re.fullmatch(r"([\w.-]+) *(?:\[.*?\])? *\(?(==[^,;)]+)\)? *(;.*)?", line) for line in requirements)
    return {canonicalize_name(match[1]): "".join(match.groups("")) for match in matches if match}


def find_protected_packages(
    installed: "Collection[str]", get_requirements: "Callable[[str], list[str]]"
) -> "list[str]":
    """Return the names in `installed` that must not be replaced: torch's family, and what torch pins transitively."""
    pinned = ["torch"] if "torch" in installed else []
    # The list grows during the loop.
    for name in pinned:
        for dependency in parse_exact_pins(get_requirements(name)):
            if dependency in installed and dependency not in pinned:
                pinned.append(dependency)
    return [name for name in sorted(installed) if name in pinned or TORCH_FAMILY.fullmatch(name)]


def get_pip_variables(targets: "list[str]", torch_index: "str | None") -> "dict[str, str]":
    """Return the environment variables for a user's pip. An index that needs credentials is not passed on."""
    variables = {}
    if targets:
        variables[GPU_TARGETS_VARIABLE] = " ".join(targets)
    if torch_index and REDACTED not in torch_index:
        variables[TORCH_INDEX_VARIABLE] = torch_index
    return variables


def get_gpu_build_variables(targets: "list[str]") -> "dict[str, str]":
    """Without these, torch queries the machine's GPU, and many packages omit their GPU code if there is none."""
    if not targets:
        return {}
    nvidia_variable, amd_variable = GPU_ARCH_VARIABLES
    variable = amd_variable if targets[0].startswith("gfx") else nvidia_variable
    return {variable: ";".join(targets), "FORCE_CUDA": "1"}


def get_nvcc_requirements(cuda_version: str) -> "list[str]":
    """Return the requirements for NVIDIA's wheels of nvcc. Before CUDA 13 those hold only the assembler."""
    match = re.match(r"(\d+)\.\d+", cuda_version)
    return [f"cuda-toolkit[cccl,crt,nvcc,nvvm]=={match[0]}.*"] if match and int(match[1]) >= 13 else []
