"""The base class for modules without a container, whose module file has the revision's directory as its root."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from easybuild.tools.build_log import EasyBuildError
from easybuild.tools.modules import get_software_root_env_var_name

from ... import VERSION
from ...model import native_metadata
from ...model.inputs import InputFile
from ...model.manifest import MANIFEST_PATH, AddonOptions, NativeManifest, serialize_manifest
from .. import easybuild_internals
from ..contents.installation import write_files
from ..modulefile.native_root import resolve_current_link_on_load, use_loaded_root_on_unload
from .revision_steps import RevisionSteps


class NativeSteps(RevisionSteps):
    def create_manifest(self, directory: str | Path) -> NativeManifest:
        options = AddonOptions(self.cfg["keep_revisions_days"])
        return NativeManifest(self.module_name, str(self.root), VERSION, str(directory), options)

    def begin_revision(self) -> Path:
        return self.revisions.begin_revision(Path(self.mod_filepath), self.create_manifest(self.root))

    def write_manifest(
        self, inputs: list[InputFile] | None = None, *, has_launcher: bool = False, base: str = ""
    ) -> None:
        manifest = self.create_manifest(self.installdir)
        manifest = manifest._replace(inputs=inputs or [], has_launcher=has_launcher, base=base)
        write_files(Path(self.installdir), {MANIFEST_PATH: serialize_manifest(manifest)})

    def write_metadata(self, build_id: str) -> None:
        """Write `build_id` and the EBROOT variables of the loaded dependencies, for the start-up hook."""
        root_variable = get_software_root_env_var_name(self.name)
        variables = sorted(name for name in os.environ if name.startswith("EBROOT") and name != root_variable)
        metadata = native_metadata.NativeMetadata(build_id=build_id, dependency_variables=variables)
        write_files(Path(self.installdir), {native_metadata.PATH: metadata.serialize()})

    def use_revision_as_installdir(self) -> contextlib.AbstractContextManager[None]:
        """Default to the current revision, for --module-only and --sanity-check-only.

        The files of revision 0 are in the installation root.
        """
        current = self.revisions.get_directory(self.revisions.current) if self.revisions.current else self.root
        return easybuild_internals.override_installdir(self, self.revision or current)

    def make_module_description(self) -> str:
        text = use_loaded_root_on_unload(super().make_module_description(), self.name)
        return resolve_current_link_on_load(text) if Path(self.installdir) == self.root / "current" else text

    def make_module_step(self, fake: bool = False) -> str:
        with self.use_revision_as_installdir():
            if not (fake or self.dry_run or Path(self.installdir, "lib").is_dir()):
                raise EasyBuildError("%s holds no installation. Install it with `eb --rebuild`", self.root)
            self.update_config_template_run_step()
            return super().make_module_step(fake=fake)

    def write_module_file(self, path: Path, *, is_linked: bool) -> str:
        follows_current = not is_linked and bool(self.revisions.current)
        directory = self.root / "current" if follows_current else self.installdir
        with easybuild_internals.override_installdir(self, directory):
            self.update_config_template_run_step()
            return super().write_module_file(path, is_linked=is_linked)
