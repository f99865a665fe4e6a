"""Imported by a .pth file in every Python of a layer while pip fills it, so that a nested pip has the same rules."""

import os
import sys

import private_arguments

from _ebtorch import startup
from _ebtorch.model.compiling import IN_LAYER_VARIABLE

private_arguments.patch_popen()
os.environ[IN_LAYER_VARIABLE] = "1"
sys.meta_path.insert(0, startup.ImportHook())
