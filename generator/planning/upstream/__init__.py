"""Find toolchains, dependencies and their Python packages on EasyBuild's robot path."""
