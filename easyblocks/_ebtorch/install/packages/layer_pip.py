"""Install pip's packages in a layer, and record their versions."""

from __future__ import annotations

import contextlib
import json
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from easybuild.tools.build_log import EasyBuildError

from ...model.compiling import ROCM_SDK, get_nvcc_requirements
from ...model.names import canonicalize_name
from ...model.urls import REDACTED, LockedFile, find_secrets, redact_credentials, strip_credentials
from .. import credentials
from ..image import missing_pip
from ..image.runtime import Argv
from . import locked_wheels
from .compiling import Compiler
from .layer import PipLayer
from .requirements import extract_host_paths

INSTALL_ARGUMENTS = ("install", "--no-compile", "--no-input", "--no-warn-script-location")


def install_requirements(compiler: Compiler, requirements_file: Path | None) -> None:
    """Install pip_requirements and `requirements_file`, from the locked files if pip_wheels is set."""
    layer, options = compiler.layer, compiler.layer.options
    if layer.base_metadata and not layer.base_metadata.has_pip:
        missing_pip.install_pip(layer.base_metadata, layer.get_site_packages(), layer.run)
    generated_file = layer.build_directory / "listed-requirements.txt"
    arguments: list[str | Path] = ["--requirement", generated_file]
    layer.requirements.add_lines(
        enumerate("\n".join(options["pip_requirements"]).splitlines(), 1), "pip_requirements", layer.build_directory
    )
    if requirements_file:
        arguments += ["--requirement", requirements_file]
        layer.requirements.add_file(requirements_file)
    if options["pip_no_deps"]:
        arguments.append("--no-deps")
    variables, binds = {}, []
    if options["pip_wheels"] is not None:
        # Pass the requirements too, so that pip checks these wheels against them.
        arguments += ["--no-index", *(f"{file.project}=={file.version}" for file in _get_locked_files(layer))]
        wheels = layer.build_directory / locked_wheels.WHEEL_DIRECTORY
        wheels.mkdir(exist_ok=True)
        variables["PIP_FIND_LINKS"] = wheels.as_uri()
        binds += locked_wheels.get_cache_binds(wheels.iterdir())
        if any(file.is_sdist for file in _get_locked_files(layer)):
            _install_with_sdists(compiler, variables, binds)
    else:
        if options["pip_index_url"]:
            variables["PIP_INDEX_URL"] = options["pip_index_url"]
        if options["torch_index_url"] and not options["pip_wheel_dir"]:
            variables["EBTORCH_TORCH_INDEX"] = options["torch_index_url"]
        binds += extract_host_paths(" ".join(variables.values()))
        if options["pip_compile"]:
            arguments += ["--no-binary", ",".join(options["pip_compile"])]
            if (
                layer.base_metadata
                and "nvcc" not in layer.base_metadata.compilers
                and (nvcc := get_nvcc_requirements(compiler.cuda_version))
            ):
                compiler.install_build_requirements(nvcc, variables, binds)
        variables |= compiler.build_variables
    try:
        generated_file.write_text("".join(f"{line}\n" for line in options["pip_requirements"]), encoding="utf-8")
        _run_pip_install(compiler, arguments, variables, binds)
    finally:
        # EasyBuild keeps the directory of a failed build.
        credentials.redact_files([generated_file])
    finalize_layer(layer)
    _unmark_dependencies(layer)
    compiler.verify_extensions()


def install_pip_section(compiler: Compiler, lines: list[str]) -> None:
    """Install the `lines` of an environment.yml's pip: section."""
    layer = compiler.layer
    # Beside the other sources, because a line may name a file by its relative path.
    generated_file = layer.build_directory / "conda-pip-requirements.txt"
    try:
        generated_file.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        _run_pip_install(compiler, ["--requirement", generated_file], compiler.build_variables, [])
    finally:
        credentials.redact_files([generated_file])
    finalize_layer(layer)
    compiler.verify_extensions()


@contextlib.contextmanager
def _enable_startup_hook(layer: PipLayer) -> Iterator[None]:
    """Load files/layer/layer_hook.py in each Python of the layer. Build isolation would replace a sitecustomize."""
    pth_file = layer.get_site_packages() / "ebtorch-pip-rules.pth"
    scripts = ascii(str(layer.scripts_directory))
    pth_file.write_text(f"import sys; sys.path.insert(0, {scripts}); import layer_hook; sys.path.remove({scripts})\n")
    try:
        yield
    finally:
        pth_file.unlink()


def _run_pip_install(compiler: Compiler, arguments: Argv, variables: dict[str, str], binds: list[str]) -> None:
    layer = compiler.layer
    command = [layer.python, layer.scripts_directory / "run_pip.py", *INSTALL_ARGUMENTS, *arguments]
    with _enable_startup_hook(layer):
        result = layer.run_unchecked(command, variables=variables, binds=binds, stream_output=True)
    if result.returncode:
        raise compiler.create_build_error("pip", result)


def _install_with_sdists(compiler: Compiler, variables: dict[str, str], binds: list[str]) -> None:
    """Install the wheels first, so that each sdist is built against the packages that it will run with."""
    files = _get_locked_files(compiler.layer)
    if pins := [f"{file.project}=={file.version}" for file in files if not file.is_sdist]:
        _run_pip_install(compiler, ["--no-index", "--no-deps", *pins], variables, binds)
    for sdist in sorted((file for file in files if file.is_sdist), key=lambda file: file.project != ROCM_SDK):
        wheel = compiler.obtain_wheel(sdist)
        _run_pip_install(
            compiler,
            ["--no-index", "--no-deps", f"{sdist.project}=={sdist.version}"],
            {"PIP_FIND_LINKS": wheel.parent.as_uri()},
            [],
        )


def finalize_layer(layer: PipLayer) -> None:
    """Redact pip's metadata and reject editable packages. Call this after pip has installed into the layer."""
    direct_url_files = list(layer.get_site_packages().glob("*.dist-info/direct_url.json"))
    # pip omits a user and password from these files, but not a token.
    credentials.redact_files(direct_url_files)
    # These can come from a requirements file that only pip could read.
    editable = [
        path.parent for path in direct_url_files if json.loads(path.read_bytes()).get("dir_info", {}).get("editable")
    ]
    if names := ", ".join(path.stem for path in [*editable, *layer.get_site_packages().glob("*.egg-link")]):
        raise EasyBuildError("%s would stay outside the layer, as an editable package. Remove its -e", names)


def _get_locked_files(layer: PipLayer) -> list[LockedFile]:
    return list(map(locked_wheels.parse_locked_url, layer.options["pip_wheels"] or []))


def _unmark_dependencies(layer: PipLayer) -> None:
    """Remove REQUESTED from the dependencies. pip marks every locked wheel, because each is an argument."""
    dependencies = {file.project for file in _get_locked_files(layer)} - layer.requirements.projects
    for marker in layer.get_site_packages().glob("*.dist-info/REQUESTED"):
        if canonicalize_name(marker.parent.name.partition("-")[0]) in dependencies:
            marker.unlink()
            record_file = marker.with_name("RECORD")
            record_file.write_bytes(re.sub(rb"(?m)^[^/\n]*\.dist-info/REQUESTED,.*\n", b"", record_file.read_bytes()))


def export_requirements(layer: PipLayer) -> None:
    """Write a requirements file that reproduces the installed versions."""
    lines = [*format_index_options(layer), *freeze_requirements(layer).values()]
    (layer.pins_directory / "requirements.txt").write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def format_index_options(layer: PipLayer) -> list[str]:
    """Return the lines of a requirements file that select the packages' sources."""
    lines = []
    if layer.options["pip_no_deps"]:
        lines.append("# pip_no_deps = True")
    if layer.options["pip_compile"]:
        lines.append(f"--no-binary {','.join(layer.options['pip_compile'])}")
    if index := layer.options["pip_index_url"]:
        # Without its credentials, the URL would only override the easyconfig's working one.
        lines.append(f"# --index-url {redact_credentials(index)}" if find_secrets(index) else f"--index-url {index}")
    for option, value in dict.fromkeys(layer.requirements.options):
        # A later run can read a user and password from ~/.netrc, but not a token.
        stripped = strip_credentials(value) if find_secrets(value) else value
        line = f"{option} {shlex.quote(stripped) if ' ' in stripped else stripped}".strip()
        lines.append(f"# {line}" if REDACTED in line else line)
    return lines


def freeze_requirements(layer: PipLayer) -> dict[str, str]:
    """Return the pinned requirement for each installed project."""
    frozen = layer.build_directory / "frozen.txt"
    freeze = [layer.python, "-m", "pip", "freeze", "--all", "--path", layer.to_mounted_path(layer.get_site_packages())]
    layer.run(["/bin/sh", "-c", '"$@" >"$0"', frozen, *freeze], "pip freeze")
    lines = {canonicalize_name(re.split("[= ]", line)[0]): line for line in frozen.read_text("utf-8").splitlines()}
    for project, line in lines.items():
        # A file from `sources` will be in the next build's directory.
        lines[project] = re.sub(rf".* @ {re.escape(layer.build_directory.as_uri())}(/[^#%]*)?(#.*)?$", r".\1", line)
    # A requirements file cannot name an index for each project, but it can name the URL of each file.
    for project, url in _get_file_urls(layer).items():
        if project in lines and " @ " not in lines[project]:
            lines[project] = f"{project} @ {url}"
    build_options = layer.requirements.build_options
    return {
        project: redact_credentials(f"{line} {build_options.get(project, '')}".strip())
        for project, line in lines.items()
    }


def _get_file_urls(layer: PipLayer) -> dict[str, str]:
    if layer.options["pip_wheels"]:
        return {file.project: f"{file.url}#sha256={file.sha256}" for file in _get_locked_files(layer)}
    path = layer.scripts_directory / "from-torch-index.json"
    is_public = path.exists() and not find_secrets(layer.options["torch_index_url"] + path.read_text())
    return json.loads(path.read_text()) if is_public else {}
