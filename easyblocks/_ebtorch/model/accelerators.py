"""The properties of each accelerator, for the image probe, the launcher, pytorch-doctor and the generator."""

# ruff: noqa: RUF012 (nothing changes the table, so its defaults can be shared)
from typing import NamedTuple


class Accelerator(NamedTuple):
    label: str
    # The source of the accelerator's version: an attribute of torch.version, or a package of such builds only.
    version_attribute: str = ""
    version_package: str = ""
    # The name of its devices in torch, such as torch.cuda, and of its backend in torch.distributed.
    torch_device: str = ""
    backend: str = "gloo"
    # The value of torchrun's --nproc_per_node that starts a worker for each device.
    torchrun_workers: str = "1"
    # Glob patterns for files that only a node with such a device has.
    devices: "tuple[str, ...]" = ()
    # Files that indicate its driver, which a login node may have without a device. The flag is passed there too.
    driver_files: "tuple[str, ...]" = ()
    # The runtime's flag, if the image needs the host's driver libraries.
    flag: str = ""
    # The runtime's flag, if the image needs only the devices. It is passed when the runtime mounts a minimal /dev.
    flag_if_hidden: str = ""
    # The visible-devices environment variables. Each selects among the devices that the previous ones leave.
    visibility_variables: "tuple[str, ...]" = ()
    # Slurm may copy the first of those into these, where it would apply a second time.
    duplicate_visibility_variables: "tuple[str, ...]" = ()
    # By release of torch: the variable to set to 0..n-1, because that release ignores the first one when it counts.
    device_count_variables: "dict[str, str]" = {}
    # The environment variable of each kernel cache, with the name of its subdirectory.
    caches: "dict[str, str]" = {}
    # The environment variables that default to the directory in which the runtime mounts the driver.
    driver_variables: "tuple[str, ...]" = ()
    # The compiler of its extensions.
    compiler: str = ""
    # An attribute of torch.version in newer builds that gives the release, where `version_attribute` does not.
    release_attribute: str = ""

    @property
    def has_nccl(self) -> bool:
        """Whether torch.distributed uses NCCL or RCCL, which load a network plugin."""
        return self.backend == "nccl"


# The first entry whose version a torch build defines applies, since a ROCm build may have torch.version.cuda too.
ACCELERATORS = {
    "ipu": Accelerator("Poplar", version_package="poptorch"),
    "rocm": Accelerator(
        "ROCm",
        version_attribute="hip",
        # ROCm 10.1 has HIP 7.16.
        release_attribute="rocm",
        torch_device="cuda",
        backend="nccl",
        torchrun_workers="gpu",
        devices=("/dev/kfd",),
        # --rocm also puts the host's ROCm libraries before the image's, and those may need a newer C library.
        flag_if_hidden="--rocm",
        visibility_variables=("ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"),
        duplicate_visibility_variables=("CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"),
        # pytorch/pytorch pull requests 129650 and 144026 added support for the other two variables.
        device_count_variables={
            "2.4": "HIP_VISIBLE_DEVICES",
            "2.5": "CUDA_VISIBLE_DEVICES",
            "2.6": "CUDA_VISIBLE_DEVICES",
        },
        caches={"MIOPEN_USER_DB_PATH": "miopen", "MIOPEN_CUSTOM_CACHE_DIR": "miopen"},
        compiler="hipcc",
    ),
    "cuda": Accelerator(
        "CUDA",
        version_attribute="cuda",
        torch_device="cuda",
        backend="nccl",
        torchrun_workers="gpu",
        devices=("/dev/nvidia[0-9]*",),
        driver_files=("/dev/nvidiactl",),
        flag="--nv",
        visibility_variables=("CUDA_VISIBLE_DEVICES",),
        caches={"CUDA_CACHE_PATH": "cuda"},
        driver_variables=("TRITON_LIBCUDA_PATH",),
        compiler="nvcc",
    ),
    "xpu": Accelerator(
        "Intel GPUs",
        version_attribute="xpu",
        torch_device="xpu",
        backend="xccl",
        torchrun_workers="xpu",
        # /dev/dri exists for every vendor's GPUs, so match a device that is bound to one of Intel's drivers.
        devices=("/sys/bus/pci/drivers/i915/0*", "/sys/bus/pci/drivers/xe/0*"),
        visibility_variables=("ZE_AFFINITY_MASK",),
        caches={"SYCL_CACHE_DIR": "sycl", "NEO_CACHE_DIR": "neo"},
        compiler="icpx",
    ),
    "cpu": Accelerator("CPUs"),
}


def detect_accelerator(version_file: str) -> str:
    """Return the accelerator of a build of torch, from the text of its version.py. Importing torch takes seconds."""
    defined = set()
    for line in version_file.splitlines():
        target, _, value = line.replace(" ", "").partition("=")
        if value.strip("'\"") not in ("", "None"):
            defined.add(target.partition(":")[0])
    for name, accelerator in ACCELERATORS.items():
        if accelerator.version_attribute and accelerator.version_attribute in defined:
            return name
    return "cpu"


def get_launcher_settings(accelerator: Accelerator, torch_version: str) -> "dict[str, object]":
    """Return the fields of the launcher's Settings that depend on the build of torch."""
    torch_release = ".".join(torch_version.split(".")[:2])
    return {
        "devices": [*accelerator.devices, *accelerator.driver_files],
        "flag": accelerator.flag,
        "flag_if_hidden": accelerator.flag_if_hidden,
        "visibility_variables": accelerator.visibility_variables,
        "duplicate_visibility_variables": accelerator.duplicate_visibility_variables,
        "device_count_variable": accelerator.device_count_variables.get(torch_release, ""),
        "caches": accelerator.caches,
        "driver_variables": accelerator.driver_variables,
        "torchrun_workers": accelerator.torchrun_workers,
    }
