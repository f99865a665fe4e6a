# `mkdocs serve` shows the manual, and `mkdocs build` writes it to .work/manual.
site_name: ebtorch
site_description: PyTorch as ordinary modules on HPC clusters
site_dir: .work/manual
theme: readthedocs
hooks: [tools/manual.py]

strict: true
validation:
  absolute_links: warn
  anchors: warn
  unrecognized_links: warn

# A page in docs/ that is not listed here appears under "More".
nav:
  - Home: README.md
  - Users:
      - user-guide.md
      - editors.md
      - slurm.md
      - schedulers.md
      - debugging.md
      - troubleshooting.md
      - differences.md
  - Sites:
      - maintainer-guide.md
      - updating.md
      - addons.md
      - compiling.md
      - wheels.md
      - network.md
      - installing.md
      - locking.md
      - upkeep.md
      - SECURITY.md
      - CHANGELOG.md
  - Reference:
      - glossary.md
      - commands.md
      - catalogue.md
      - parameters.md
      - matrix.md
      - patches.md
  - Developers:
      - CONTRIBUTING.md
      - architecture.md
      - python-interface.md
      - testing.md
      - gpu.md
      - emulated-node.md
      - speed.md
