"""Determine which environment variables the launcher sets and resets in the container."""

from __future__ import annotations

from ...model.manifest import NOT_ACTIVATION, ImageMetadata

# Other modules set these for the host's compilers, libraries and Python. The image's values replace them.
ISOLATED_VARIABLES = """
    PYTHONHOME PYTHONEXECUTABLE EBPYTHONPREFIXES CONDA_PREFIX CONDA_DEFAULT_ENV
    CONDA_EXE CONDA_PYTHON_EXE CONDA_SHLVL LOCPATH GCC_EXEC_PREFIX COMPILER_PATH
    CC CXX CPP FC F77 F90 LD AR MPICC MPICXX CFLAGS CXXFLAGS CPPFLAGS FFLAGS FCFLAGS LDFLAGS LIBS
    CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH LIBRARY_PATH LD_RUN_PATH LD_PRELOAD PKG_CONFIG_PATH
    CMAKE_PREFIX_PATH CMAKE_LIBRARY_PATH CMAKE_INCLUDE_PATH MKLROOT OPAL_PREFIX BASH_ENV
    CUDA_HOME CUDA_PATH CUDA_ROOT CUDNN_HOME NCCL_HOME ROCM_PATH ROCM_HOME HIP_PATH HIP_LIB_PATH HIP_DEVICE_LIB_PATH
""".split()


def get_image_variables(metadata: ImageMetadata) -> dict[str, str]:
    """Return the variables that the image sets, so that the launcher can distinguish them from the user's."""
    runtime_prefixes = ("APPTAINER", "SINGULARITY", "HOME", "TERM", "PROMPT_COMMAND")
    return {
        name: value
        for name, value in sorted(metadata.environment.items())
        if name.isidentifier()
        and name not in NOT_ACTIVATION
        and not (name.startswith(runtime_prefixes) or name.lower().endswith("_proxy") or (name, value) == ("LANG", "C"))
    }
