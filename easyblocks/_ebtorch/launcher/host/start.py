"""Run a command in a container: join a running one, or else have the runtime start one for this command."""

import os

from ...model import command_table
from ...model.errors import CommandError
from ...model.invocation import HostAccess, Invocation, Layers
from ...model.settings import Settings
from .. import processes, syscalls
from ..container import main as container
from ..container.stubs import generate_socket_name
from . import addons, binds, container_key, exec_server, file_systems, packages, programs, runtime, shared_container
from .container_key import PER_COMMAND, SHARED

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from .. import CommandLoader


class ContainerPlan:
    """The container that an invocation needs in the launch mode `mode`: its binds and the runtime's command."""

    def __init__(
        self, settings: Settings, invocation: Invocation, layers: Layers, addon_binds: "list[str]", mode: str
    ) -> None:
        def inspect_files(host_files: file_systems.HostFiles) -> "tuple[dict[str, Any], list[object]]":
            bind_plan = binds.plan_binds(settings, invocation, layers, addon_binds, host_files)
            if mode != SHARED:
                return vars(bind_plan), []
            return vars(bind_plan), container_key.get_file_state(settings, invocation, bind_plan, host_files)

        def list_required_paths() -> "list[str]":
            return binds.list_required_paths(settings, invocation, layers)

        user_namespace = mode != PER_COMMAND and invocation.getenv("EBTORCH_JOIN").lower() == "namespace"
        # Unresponsive paths are skipped if an overlay can provide them. Otherwise the command waits for them.
        for wait_for_all in False, True:
            (bind_fields, self.file_state), unresponsive_paths = file_systems.inspect_with_timeout(
                settings, invocation, list_required_paths, inspect_files, wait_for_all=wait_for_all
            )
            self.bind_plan = binds.BindPlan(**bind_fields)
            self.command = runtime.RuntimeCommand(settings, invocation, self.bind_plan, user_namespace=user_namespace)
            if not unresponsive_paths:
                break
            from . import unresponsive_mounts

            overlay = unresponsive_mounts.create_overlay(settings, invocation, self.command, unresponsive_paths)
            if overlay:
                paths = ", ".join(unresponsive_paths)
                settings.warn(f"{paths} does not answer. This command waits only when it uses that.")
                self.command.options += ["--overlay", f"{overlay}:ro"]
                break

    def build_host_access(
        self, settings: Settings, invocation: Invocation, container_id: int, *, shared: bool = False
    ) -> HostAccess:
        """`container_id` is the PID of the namespace server, or of the command in a per-command container."""
        stub_names, user_directories = programs.select_programs(settings, invocation)
        return HostAccess(
            relocated_variables=self.bind_plan.relocated_variables,
            named_paths=self.bind_plan.named_paths,
            working_directory_is_shadowed=self.bind_plan.start_directory != "/",
            remapped_binds=self.bind_plan.remapped_binds,
            exec_socket=generate_socket_name(invocation, stub_names, container_id),
            programs=stub_names,
            user_directories=user_directories,
            shared=shared,
        )


def resolve_layers(settings: Settings, invocation: Invocation) -> "tuple[Layers, list[str]]":
    """Return the user's packages and the add-ons, and the binds of the add-ons."""
    invocation.check_working_directory()
    user_directory, squashfs_path = packages.resolve_package_paths_and_record_usage(settings, invocation)
    mount_points, command_directories, addon_binds = addons.resolve_addons(settings, invocation)
    layers = Layers(
        packages=user_directory, squashfs_path=squashfs_path, addons=mount_points, addon_commands=command_directories
    )
    return layers, addon_binds


def run_in_container(settings: Settings, invocation: Invocation, load_command: "CommandLoader") -> "NoReturn":
    mode, reason = container_key.choose_launch_mode(settings, invocation)
    layers, addon_binds = resolve_layers(settings, invocation)
    plan = ContainerPlan(settings, invocation, layers, addon_binds, mode)
    if mode != PER_COMMAND:
        key = container_key.compute_key(invocation, layers, plan.command, plan.file_state) if mode == SHARED else ""
        try:
            reply, descriptors = shared_container.find_container(invocation, plan.command, key)
        except CommandError as error:
            reason = str(error)
        else:
            _join_container(settings, invocation, layers, plan, reply, descriptors, load_command)
        if "--userns" in plan.command.options:
            plan = ContainerPlan(settings, invocation, layers, addon_binds, PER_COMMAND)
    _start_per_command_container(settings, invocation, layers, plan, reason)


def _join_container(
    settings: Settings,
    invocation: Invocation,
    layers: Layers,
    plan: ContainerPlan,
    reply: "dict[str, Any]",
    descriptors: "list[int]",
    load_command: "CommandLoader",
) -> "NoReturn":
    """Enter the container that the namespace server's `reply` and `descriptors` describe, and execute the command."""
    description = f"joined through its namespace, kept by process {reply['server_pid']}"
    _print_start_report(settings, invocation, plan, {"Container": description})
    if not reply["is_protected"] and command_table.has_flag(invocation.name, command_table.PRINT_START_REPORT):
        from .runtime_process import UNPROTECTED_WARNING

        os.write(1, UNPROTECTED_WARNING)
    user_namespace_fd, mount_namespace_fd, root_fd, scratch_fd = descriptors
    access = plan.build_host_access(settings, invocation, reply["server_pid"], shared=reply["is_shared"])
    child_pid = exec_server.start_exec_server(settings, invocation, access, reply["mount_namespace"], scratch_fd)
    syscalls.enter_container(user_namespace_fd, mount_namespace_fd, root_fd)
    container.run_prepared_command(settings, invocation, layers, access, reply["image_env"], load_command, child_pid)


def _start_per_command_container(
    settings: Settings, invocation: Invocation, layers: Layers, plan: ContainerPlan, reason: str
) -> "NoReturn":
    from . import per_command_container

    _print_start_report(settings, invocation, plan, {"Container": "started for this command", "Not joined": reason})
    access = plan.build_host_access(settings, invocation, invocation.pid)
    os.chdir(plan.command.working_directory)
    per_command_container.run_in_new_container(
        settings, invocation, access, plan.command.get_argv(), plan.command.env, layers=vars(layers)
    )


def _print_start_report(
    settings: Settings, invocation: Invocation, plan: ContainerPlan, mode_rows: "dict[str, str]"
) -> None:
    """Describe the container, for EBTORCH_DEBUG and PRINT_START_REPORT. `mode_rows` describe the launch mode."""
    command, bind_plan = plan.command, plan.bind_plan
    if invocation.getenv("EBTORCH_DEBUG"):
        settings.warn(f"APPTAINER_BIND={','.join(bind_plan.binds)} {' '.join(command.get_argv())}")
        settings.warn("the container was " + ", because ".join(mode_rows.values()))
    if command_table.has_flag(invocation.name, command_table.PRINT_START_REPORT):
        version = processes.capture_output([command.program, "--version"], command.env).strip()
        rows = {
            "Module": f"{settings.module} in {settings.revision}",
            "Node": invocation.node,
            "Image": command.image,
            "Runtime": f"{version} ({command.program}) {' '.join(command.options)}",
            **mode_rows,
            "Binds": " ".join([*bind_plan.binds, *bind_plan.mount_option_paths]),
            "Binds skipped": " ".join(bind_plan.skipped_sources) or "none",
        }
        os.write(1, os.fsencode("".join(f"{label:13} {text}\n" for label, text in rows.items())))
