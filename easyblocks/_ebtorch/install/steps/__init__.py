"""The base classes of the easyblocks. They implement EasyBuild's steps with the sibling packages."""
