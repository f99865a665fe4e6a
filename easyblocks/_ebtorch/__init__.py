"""The implementation of the easyblocks. The underscore keeps EasyBuild from listing it as one.

An installation has a copy of all but install/ and revisions/, as the package `_ebtorch`. So its parts use
relative imports.
"""

VERSION = "0.5.0"
