"""The base class of the easyblocks that build in a container."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from easybuild.tools.build_log import EasyBuildError

from .. import easybuild_internals
from ..image import registry_credentials, squashfs
from ..image.runtime import Runtime
from ..packages.layer import Layer
from .pip_steps import PipSteps


class ContainerSteps(PipSteps):
    """The steps that a container module and its add-ons share. `image` is the SIF that they build in."""

    layer: Layer | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        registry_credentials.withhold_from_environment()
        super().__init__(*args, **kwargs)
        self.image = Path()

    @functools.cached_property
    def runtime(self) -> Runtime:
        raise NotImplementedError

    @property
    def has_layer(self) -> bool:
        """Whether the easyconfig requests a layer."""
        return True

    @functools.cached_property
    def mount_test_result(self) -> tuple[str, str]:
        """The compression to use, and the reason why this node cannot install the module, or ""."""
        return squashfs.choose_compression(self.runtime, self.options["compression"], for_layer=self.has_layer)

    @property
    def compression(self) -> str:
        return self.mount_test_result[0]

    def check_site(self) -> None:
        """Fail if this node cannot run containers or mount the layer."""
        if blocking_reason := self.mount_test_result[1]:
            raise EasyBuildError("%s", blocking_reason)

    def prepare_step(self, *args: Any, **kwargs: Any) -> None:
        """Skip the RPATH compiler wrappers, because nothing is compiled on the host."""
        easybuild_internals.skip_compiler_wrappers(self)
        super().prepare_step(*args, **kwargs)

    def sanity_check_cuda(self, *args: Any, **kwargs: Any) -> list[str]:
        """Skip this check, because cuobjdump cannot read the device code inside the image."""
        return []

    def make_module_req(self, *args: Any, **kwargs: Any) -> str:
        """Emit only modextrapaths. The footer sets PATH, and lib and share are valid only in the container."""
        if not easybuild_internals.drop_search_paths(self):
            return ""
        with self.use_revision_as_installdir():
            return super().make_module_req(*args, **kwargs)
