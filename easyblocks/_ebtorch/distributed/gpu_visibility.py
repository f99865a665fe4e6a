"""Keep the visible-devices variables consistent, and give a task a LOCAL_RANK that indexes its visible GPUs."""

from ..model.errors import CommandError
from ..model.settings import Settings


def remove_duplicate_variables(settings: Settings, env: "dict[str, str]") -> None:
    """Remove from `env` the variables that would apply the first visible-devices variable a second time.

    These are Slurm's copies of it, and what get_device_count_variables() has set for a parent process.
    """
    counted_devices = env.pop("_EBTORCH_COUNTED", "")
    if counted_devices and env.get(settings.device_count_variable) == counted_devices:
        del env[settings.device_count_variable]
    first_value = env.get(settings.visibility_variables[0]) if settings.visibility_variables else ""
    for name in settings.duplicate_visibility_variables:
        if first_value and env.get(name) == first_value:
            del env[name]


def get_effective_variable(settings: Settings, env: "dict[str, str]") -> str:
    """Return the name of the variable that decides which GPUs torch sees, or '' for a build without GPU support."""
    names = settings.visibility_variables
    return next((name for name in reversed(names) if name in env), names[0] if names else "")


def parse_device_list(value: str) -> "list[str]":
    """Split the value of a visible-devices variable. A value such as NoDevFiles or -1 lists no device."""
    return value.rstrip(",").split(",") if value[:1].isdigit() or value.startswith(("GPU-", "MIG-")) else []


def assign_gpu(settings: Settings, env: "dict[str, str]", task_index: int) -> "dict[str, str]":
    """Return the environment variables that select a GPU for the node's task with the index `task_index`.

    A visible-devices variable that is already set is narrowed, and no second one is added.
    """
    per_task = env.get("EBTORCH_GPU_PER_TASK") or str(int(settings.gpu_per_task))
    if per_task not in ("0", "1"):
        raise CommandError(f"EBTORCH_GPU_PER_TASK is '{per_task}'. Set it to 1 or 0.")
    name = get_effective_variable(settings, env)
    devices = parse_device_list(env.get(name, ""))
    if not name or (name in env and not devices):
        return {"LOCAL_RANK": str(task_index)}
    local_rank = task_index % len(devices) if devices else task_index
    # A process can use only one MIG instance, which is then its device 0.
    if per_task == "0" and not (devices and devices[local_rank].startswith("MIG-")):
        return {"LOCAL_RANK": str(local_rank)}
    return {name: devices[local_rank] if devices else str(task_index), "LOCAL_RANK": "0"}


def get_device_count_variables(settings: Settings, env: "dict[str, str]") -> "dict[str, str]":
    """Return variables that list the visible GPUs as 0..n-1, or nothing if this release of torch does not need them.

    Some releases ignore the first visible-devices variable when they count GPUs.
    """
    name = get_effective_variable(settings, env)
    if not settings.device_count_variable or name != settings.visibility_variables[0]:
        return {}
    device_count = len(parse_device_list(env.get(name, "")))
    indexes = ",".join(map(str, range(device_count)))
    return {"_EBTORCH_COUNTED": indexes, settings.device_count_variable: indexes} if device_count else {}
