# yaml-language-server: $schema=ebtorch.schema.json
# "ebtorch list" shows the cells of this matrix, and "ebtorch generate" writes their easyconfigs.
format: 1

# Start from the whole shipped catalogue:
# extends: shipped

profiles:
  mysite:
    extends: generic              # or lumi, slingshot, infiniband, jsc
    optional_binds: [/scratch]

overrides:
  - when: {kind: container}
    profile: mysite

# Modules on top of the containers, with one cell for each container that "when" selects:
# addons:
#   - name: Lightning
#     version: 2.6.6
#     when: {pytorch: ">=2.9"}
#     pip_requirements: [lightning==2.6.6]

# Keep this list last: "ebtorch import IMAGE.sif >> ebtorch.yaml" adds to it.
builds:
  # Official wheels on a Python image, with one cell for each combination.
  - pytorch: [2.8.0, 2.9.1]
    accelerator: [cuda/12.8, rocm/6.4]
    python: 3.12
    image_uri: docker://python:{python}-bookworm
    wheels: [torch, torchvision]
    pip_requirements: [ninja]     # torch builds C++ extensions with it

  # Native modules from the official wheels. Run "ebtorch lock" before "ebtorch generate":
  # - pytorch: 2.13.0
  #   toolchain: foss/2025b
  #   accelerator: [cpu, cuda/13.0.2, rocm/7.2]
  #   wheels: [torch, torchvision]

  # From source, with the patches and dependencies that EasyBuild uses:
  # - pytorch: 2.9.1
  #   toolchain: foss/2025b
  #   accelerator: [cpu, cuda/12.9.1]
