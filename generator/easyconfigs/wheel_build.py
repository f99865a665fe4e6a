"""The easyconfig of a wheel cell: a PyTorchBundle, or with `plain_bundle` a PythonBundle, which needs no plugin."""

from __future__ import annotations

from typing import Any

from easybuild.easyblocks.generic._ebtorch.model import compiling
from easybuild.easyblocks.generic._ebtorch.model.urls import LockedFile, redact_credentials
from easybuild.easyblocks.generic.pytorchcontainer import ACCELERATORS
from easybuild.framework.easyconfig.default import DEFAULT_CONFIG
from easybuild.tools.version import VERSION

from ..matrix.cells import Cell
from ..matrix.settings import Settings
from ..planning.upstream.dependencies import get_dependency_spec, get_external_module_specs
from ..planning.versions import tables
from . import tools
from .common import HOMEPAGE, assemble_parameters, get_gpu_targets
from .rendering.literals import Code, Extension, escape_templates
from .rendering.render import ParameterGroups
from .wheel_bundle import Bundle

SUFFIX = "-whl"
PLAIN_EASYBLOCK, REVISIONS_EASYBLOCK = "PythonBundle", "PyTorchBundle"
# The easyconfig's local variables that exts_list is built from.
EVERY_ARCH, BY_ARCH = "local_any_arch", "local_by_arch"

_SITE_PACKAGES = "lib/python%(pyshortver)s/site-packages"
_IMPORT_CHECKED = ("torch", "torchvision", "torchaudio")
# LD_LIBRARY_PATH takes precedence over RUNPATH but not over RPATH. With RUNPATH, a loaded CUDA module would make
# NVIDIA's wheels mix the libraries of two releases.
_RUNPATH_TO_RPATH = (
    f"for lib in %(installdir)s/{_SITE_PACKAGES}/nvidia/*/lib/lib*.so*; do "
    'if readelf -d "$lib" | grep -q RUNPATH; then '
    'patchelf --force-rpath --set-rpath "$(patchelf --print-rpath "$lib")" "$lib" || exit; fi; done'
)
# cuSPARSELt up to 0.8.1 has an invalid platform tag in its WHEEL file. `pip check` then fails, also for each dependent.
_SBSA_TO_ARCH = f"sed -i '/^Tag:/s/_sbsa/_%(arch)s/' %(installdir)s/{_SITE_PACKAGES}/nvidia_*.dist-info/WHEEL"


def get_versionsuffix(cell: Cell, settings: Settings) -> str:
    name, version = cell.accelerator
    label = {"cuda": "CUDA", "rocm": "ROCm"}.get(name, name.upper())
    automatic = "" if name == "cpu" else f"-{label}-{version}".rstrip("-")
    return settings.get("versionsuffix", automatic) + settings.get("suffix", SUFFIX)


def build_parameters(bundle: Bundle, settings: Settings) -> ParameterGroups:
    cell = bundle.cell
    target = " ".join(filter(None, (ACCELERATORS[cell.accelerator.name].label, cell.accelerator.version)))
    description = f"The PyTorch tensor and neural network library for {target}, from the official wheels."
    patchelf = bundle.patchelf if any(name.startswith("nvidia-") for name in bundle.bundled_files) else None
    is_plain = settings.get("plain_bundle", False)
    checked_projects = sorted((bundle.requested_projects & bundle.bundled_files.keys()) - set(_IMPORT_CHECKED))
    dependency_specs = [get_dependency_spec(package) for package, _ in bundle.dependencies]
    dependency_specs += get_external_module_specs(settings) + tools.get_dependency_specs(settings)
    groups: ParameterGroups = [
        {"easyblock": PLAIN_EASYBLOCK if is_plain else REVISIONS_EASYBLOCK},
        {"name": "PyTorch", "version": cell.pytorch, "versionsuffix": get_versionsuffix(cell, settings)},
        {"homepage": HOMEPAGE, "description": escape_templates(settings.get("description", description))},
        {"toolchain": bundle.resolver.generation.toolchain._asdict()},
        {"builddependencies": [get_dependency_spec(patchelf.package)]} if patchelf else {},
        {"dependencies": dependency_specs},
        # Projects such as sympy have an easyblock that expects an sdist. A wheel's file name gives no import name.
        {"exts_default_options": {"easyblock": "PythonPackage", "modulename": False}},
        *_build_extension_parameters(bundle),
        {"postinstallcmds": [_RUNPATH_TO_RPATH, _SBSA_TO_ARCH]} if patchelf else {},
        {"sanity_check_commands": _get_sanity_check_commands(cell)},
        {"sanity_check_projects": checked_projects} if checked_projects and not is_plain else {},
        {"use_pip": True, "sanity_pip_check": True} if VERSION < "5" else {},
        # EasyBuild did not link a wheel's binaries. Its older releases lack this parameter.
        {"check_readelf_rpath": False} if "check_readelf_rpath" in DEFAULT_CONFIG else {},
        _build_module_path_parameters(is_plain=is_plain),
        {"keep_revisions_days": settings["keep_revisions_days"]} if "keep_revisions_days" in settings else {},
    ]
    # A site's commands, paths and footers extend those that the module needs.
    overrides = dict(settings.get("parameters", {}))
    for key, value in (item for group in groups for item in group.items()):
        if isinstance(value, (list, dict)) and isinstance(overrides.get(key), type(value)):
            overrides[key] = value + overrides[key] if isinstance(value, list) else {**value, **overrides[key]}
        elif key.endswith("footer") and key in overrides:
            overrides[key] = f"{value}\n{overrides[key]}"
    variables = settings.get("modextravars", {})
    if "tools" in settings:
        gpu_targets = [gpu for gpus in get_gpu_targets(cell, settings).values() for gpu in gpus]
        index_url = redact_credentials(bundle.request.get("torch_index_url"))
        variables = {**compiling.get_pip_variables(gpu_targets, index_url), **variables}
    return assemble_parameters({**settings, "parameters": overrides, "modextravars": variables}, *groups)


def _build_extension_parameters(bundle: Bundle) -> ParameterGroups:
    """Return `exts_list`, as the wheels that all architectures share plus a list for each architecture."""
    file_lists = list(bundle.files.values())
    shared_files = [
        file for file in file_lists[0] if file.name.endswith("-any.whl") and all(file in files for files in file_lists)
    ]
    # Sdists come last, after the setuptools that builds them.
    extensions_by_arch = {
        arch: [
            create_extension(file) for file in sorted(files, key=lambda file: file.is_sdist) if file not in shared_files
        ]
        for arch, files in bundle.files.items()
    }
    return [
        {EVERY_ARCH: list(map(create_extension, shared_files))},
        {BY_ARCH: extensions_by_arch},
        {"exts_list": Code(f"{EVERY_ARCH} + {BY_ARCH}[ARCH]")},
    ]


def create_extension(file: LockedFile) -> Extension:
    source = file.name if file.download == file.name else {"filename": file.name, "download_filename": file.download}
    options = {"source_urls": [file.base_url], "sources": [source], "checksums": [file.sha256]}
    import_check = {"modulename": file.project} if file.project in _IMPORT_CHECKED else {}
    return Extension(file.project, file.version, escape_templates({**import_check, **options}))


def _get_sanity_check_commands(cell: Cell) -> list[str]:
    """Return commands that check torch.version, among others, since PyPI's file names do not identify the build."""
    name, version = cell.accelerator
    accelerator = ACCELERATORS[name]
    if name == "cpu":
        assertion = "not (torch.version.cuda or torch.version.hip)"
    elif name == "xpu" or not version:
        assertion = f"torch.version.{accelerator.version_attribute}"
    else:
        actual = f"torch.version.{accelerator.version_attribute}"
        if accelerator.release_attribute:
            actual = f"vars(torch.version).get('{accelerator.release_attribute}') or {actual}"
        expected = [str(number) for number in tables.parse_release(version)[:2]]
        assertion = f"str({actual}).split('.')[:2] == {expected}"
    programs = [
        f"import torch; assert {assertion}, 'this is another build: ' + torch.__version__",
        "import numpy, torch; ones = torch.from_numpy(numpy.ones((2, 2))); assert (ones @ ones).sum().item() == 8",
    ]
    return [f'python -s -c "{program}"' for program in programs] + ["torchrun --help"]


def _build_module_path_parameters(*, is_plain: bool) -> dict[str, Any]:
    libraries = f"{_SITE_PACKAGES}/torch/lib"
    paths = {"CMAKE_PREFIX_PATH": f"{_SITE_PACKAGES}/torch", "LD_LIBRARY_PATH": libraries, "LIBRARY_PATH": libraries}
    if not is_plain:
        # PyTorch-tools locates the module through this environment variable.
        paths["EBPYTHONPREFIXES"] = ""
    # torch's bundled libgomp must not shadow the toolchain's, and modextrapaths cannot append to LD_LIBRARY_PATH.
    # So the footers move the directory to the end, unless --filter-env-vars has omitted it.
    lua = (
        f'local libtorch = pathJoin(root, "{libraries}")\n'
        'if mode() == "load" and (os.getenv("LD_LIBRARY_PATH") or ""):find(libtorch, 1, true) then\n'
        '    remove_path("LD_LIBRARY_PATH", libtorch)\n'
        '    append_path("LD_LIBRARY_PATH", libtorch)\nend'
    )
    # Under Lmod, a Tcl module file cannot read back its changes to the environment, so it searches its own text.
    # Lmod also fails on remove-path in another module's dependency, and its append-path moves an existing directory.
    tcl = (
        f"set libtorch $root/{libraries}\n"
        "set own [open $ModulesCurrentModulefile]\n"
        "if {[regexp -line {^prepend-path\\s+LD_LIBRARY_PATH} [read $own]]} {\n"
        '    if {![info exists ModuleTool] || $ModuleTool ne "Lmod"} { remove-path LD_LIBRARY_PATH $libtorch }\n'
        "    append-path LD_LIBRARY_PATH $libtorch\n}\n"
        "close $own"
    )
    return {"modextrapaths": paths, "modluafooter": lua, "modtclfooter": tcl}
