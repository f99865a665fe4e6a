# The shipped catalogue. After a change, run in a checkout:
#   ebtorch generate --matrix shipped && ebtorch list --markdown > docs/catalogue.md
format: 1
extends: upstream/builds.yaml
description: |
  `ebtorch list --markdown` writes this page from `generator/data/catalogue.yaml`. Install an entry by either of its
  names: `eb PyTorch-2.2.0-rocm.eb`. An [add-on](matrix.md#add-ons) is a module on top of one entry, and `eb --robot`
  installs both.

  **No entry has been installed from its real image, and no source build has been compiled.** Every easyconfig passes
  `eb -x` and `eb --check-contrib`, and the source builds resolve with `eb --robot --dry-run`. Tags and digests come
  from public files, named in `catalogue.yaml`, and have not been checked against a registry. LUMI's images exist only
  on LUMI, and no checksum is known for them.

  The add-ons' versions have been installed and imported on a local image with the real CPU build of torch 2.13.0 and
  Python 3.11, and on none of the images below. Of those [that compile](compiling.md), only DeepSpeed and torch-scatter
  have been built there.

  Native modules from the official wheels are not listed here, because [a site locks its own](wheels.md).

  `torch.compile`, C++ extensions and sdists need a compiler. The tables name an image's compilers
  where a public source shows them. For an image that lacks one, add `conda_tools: [gxx]` to its settings.

builds:
  # No public image has exactly these versions. The base tags are from docker-library/official-images@37079fb336.
  # Unlike the -slim ones, they are built on buildpack-deps, which has compilers and git (docker-library/python).
  - group: wheels
    image_uri: docker://python:{python}-bookworm
    compilers: gcc, g++
    wheels: [torch, torchvision, torchaudio]
    pip_requirements: [ninja]  # torch builds C++ extensions with it
    short_name: true
    python: 3.12
    description: >-
      PyTorch, torchvision and torchaudio from the official ROCm wheels, in a container, with host commands that run
      inside it. It has no Slingshot plugin, so RCCL cannot use that network directly.
    include:
      - pytorch: 2.2.0
        accelerator: rocm/5.6
        python: 3.10
        pip_requirements: ["numpy<2"]
        installed: in the tests only, with a local base image and stub wheels
      - {pytorch: 2.2.2, accelerator: rocm/5.7, python: 3.10, pip_requirements: ["numpy<2"]}
      - {pytorch: 2.3.1, accelerator: rocm/6.0, python: 3.10}
      - {pytorch: 2.4.1, accelerator: rocm/6.1}
      - {pytorch: 2.5.1, accelerator: rocm/6.2}
      - {pytorch: 2.7.0, accelerator: rocm/6.3}

  - group: wheels
    pytorch: 2.13.0
    accelerator: cpu
    python: 3.12
    image_uri: docker://python:{python}-bookworm
    compilers: gcc, g++
    wheels: [torch]
    pip_requirements: [numpy, ninja]
    short_name: true

  # The same for NVIDIA's GPUs, and for the ROCm that comes as Python packages. The table
  # pytorch-wheels.tsv has the sources. PyTorch 2.14 is the last with CUDA 12.6, and so with kernels for GPUs up to Volta.
  - group: wheels
    image_uri: docker://python:{python}-bookworm
    compilers: gcc, g++
    wheels: [torch, torchvision]
    pip_requirements: [ninja]
    short_name: true
    python: 3.12
    include:
      - {pytorch: 2.14.1, accelerator: cuda/12.6}
      - {pytorch: 2.16.0, accelerator: cuda/13.2}
      - {pytorch: 2.14.0, accelerator: rocm/7.14}
      - {pytorch: 2.15.0, accelerator: [cpu, rocm/10.0]}

  # Tags and digests are from public GitHub files whose repositories were not identified. The compilers are from
  # the Dockerfile of pytorch/pytorch, and its issues 116696 and 170235.
  - group: pytorch
    short_name: true
    compilers: no C++ compiler
    include:
      - pytorch: 2.1.2
        accelerator: cuda/12.1
        image_uri: docker://pytorch/pytorch:2.1.2-cuda12.1-cudnn8-runtime@sha256:3387e598cb94fc248d82e712a65b10931a990cea3a2e76362ca30d135f565de4
      - pytorch: 2.2.0
        accelerator: cuda/12.1
        image_uri: docker://pytorch/pytorch:2.2.0-cuda12.1-cudnn8-runtime@sha256:e5c32997194edfc6fb0235223d1cd0433056045a468e7dfeaac390a3fcf8ae6d
      - pytorch: 2.3.1
        accelerator: cuda/12.1
        image_uri: docker://pytorch/pytorch:2.3.1-cuda12.1-cudnn8-runtime@sha256:fc47f8018254e6df30f48c48f2db1c758d44de21a8c553de1a1c451a65baa70a
      - pytorch: 2.4.1
        accelerator: cuda/12.1
        image_uri: docker://pytorch/pytorch:2.4.1-cuda12.1-cudnn9-runtime@sha256:ac7c098a81512e719afa5d2d497f812d7db3498f340a4b819c69cb7b3b257126
      - pytorch: 2.5.1
        accelerator: cuda/12.4
        image_uri: docker://pytorch/pytorch:2.5.1-cuda12.4-cudnn9-runtime@sha256:c8268a92a69bd500f8be0e665b2630ee006dadaf7bfbc24249141b15ff622755
      - pytorch: 2.6.0
        accelerator: cuda/12.4
        image_uri: docker://pytorch/pytorch:2.6.0-cuda12.4-cudnn9-runtime@sha256:77f17f843507062875ce8be2a6f76aa6aa3df7f9ef1e31d9d7432f4b0f563dee
      - pytorch: 2.7.1
        accelerator: cuda/12.8
        image_uri: docker://pytorch/pytorch:2.7.1-cuda12.8-cudnn9-runtime@sha256:c16f4c749e2d9e96878875cdf6cc45cddda1d1a36fddd371dd6f2360f1b6e2a2
      - pytorch: 2.8.0
        accelerator: cuda/12.8
        image_uri: docker://pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime@sha256:417bd75df6365104c283ea4c1651fb3530d9eb5a4c2fafa51943cff2a94e6385
      - pytorch: 2.9.1
        accelerator: cuda/12.8
        image_uri: docker://pytorch/pytorch:2.9.1-cuda12.8-cudnn9-runtime@sha256:7b324d212a4450795b49edba9949b7cdc72429148a64e974334bfe5774d51385
      - pytorch: 2.10.0
        accelerator: cuda/12.8
        image_uri: docker://pytorch/pytorch:2.10.0-cuda12.8-cudnn9-runtime@sha256:b85566342b86d13a67712e9315d40cdc2dad7f8d86df1aff3831f80835edbcca
      - pytorch: 2.11.0
        accelerator: cuda/12.8
        image_uri: docker://pytorch/pytorch:2.11.0-cuda12.8-cudnn9-runtime@sha256:eee11b3b3872a8c838e35ef48f08b2d5def2080902c7f666831310ca1a0ef2be
      - pytorch: 2.12.1
        accelerator: cuda/12.6
        image_uri: docker://pytorch/pytorch:2.12.1-cuda12.6-cudnn9-runtime@sha256:79c5599719e0b1afdb56ac2d14588b530283752d7ae6ec3c36e18ec9deb8b229
      - pytorch: 2.13.0
        accelerator: cuda/13.0
        image_uri: docker://pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime@sha256:db80a41f8428644cebcb3d75b0b62df334ab6c0e75785951eb25f48bfbd42407
      - pytorch: 2.14.0
        accelerator: cuda/13.0
        image_uri: docker://pytorch/pytorch:2.14.0-cuda13.0-cudnn9-runtime@sha256:9c99fafa01edfaa3d16da8c209b38b5970bb6fd6e72725ef60efc901489f70c6
      - pytorch: 2.15.0
        accelerator: cuda/13.2
        image_uri: docker://pytorch/pytorch:2.15.0-cuda13.2-cudnn9-runtime@sha256:924707fa828f821c9a82d987b405675df6369eee5ce368aece6757b025ffcde5

  # The same images with the CUDA toolkit, from the same sources.
  - group: pytorch
    suffix: -devel
    compilers: gcc, nvcc
    include:
      - pytorch: 2.11.0
        accelerator: cuda/12.8
        image_uri: docker://pytorch/pytorch:2.11.0-cuda12.8-cudnn9-devel@sha256:53ab3de62f6101d1e42f9be28623ab7a468a24c070d632f211ed576e30b6abd3
      - pytorch: 2.13.0
        accelerator: cuda/13.0
        image_uri: docker://pytorch/pytorch:2.13.0-cuda13.0-cudnn9-devel@sha256:c74b2049d204a55233abace509fdb1f6bdbe2d169bee382ed2f06cac00ba76c4
      - pytorch: 2.14.0
        accelerator: cuda/13.0
        image_uri: docker://pytorch/pytorch:2.14.0-cuda13.0-cudnn9-devel@sha256:cce09744eb864371df6423aaba413145afb65794837be783c33446e7ef615d20

  # Up to PyTorch 2.4, from AMD's ROCm/rocm-install-on-linux (4ffc2acda7, 06bf78188c, f297bde3af) and
  # ROCm/ROCm@e396b4898f; ROCm 6.1.2 from FZJ-JSC/CARAML@59cba3e4f2. The later ones are from public GitHub files whose
  # repositories were not identified.
  - group: rocm
    short_name: true
    include:
      - pytorch: 2.0.1
        accelerator: rocm/5.7
        python: 3.10
        image_uri: docker://rocm/pytorch:rocm5.7_ubuntu22.04_py3.10_pytorch_2.0.1@sha256:21df283b1712f3d73884b9bc4733919374344ceacb694e8fbc2c50bdd3e767ee
        image_python: /opt/conda/envs/py_3.10/bin/python
      - pytorch: 2.1.2
        accelerator: rocm/6.1
        python: 3.10
        image_uri: docker://rocm/pytorch:rocm6.1_ubuntu22.04_py3.10_pytorch_2.1.2@sha256:f6ea7cee8aae299c7f6368187df7beed29928850c3929c81e6f24b34271d652b
        short_name: false
      - pytorch: 2.1.2
        accelerator: rocm/6.1.2
        python: 3.9
        image_uri: docker://rocm/pytorch:rocm6.1.2_ubuntu20.04_py3.9_pytorch_release-2.1.2@sha256:e3c1c3cde0886689b139daad7a62ad24af3f292855f683d7b28806ae9f1d2a7e
      - pytorch: 2.2.1
        accelerator: rocm/6.3.3
        python: 3.10
        image_uri: docker://rocm/pytorch:rocm6.3.3_ubuntu22.04_py3.10_pytorch_release_2.2.1@sha256:a2fe20e170feb9e05da3e5728bb98e40d08567e137be8e6ba797962ed2852608
      - pytorch: 2.3.0
        accelerator: rocm/6.2
        python: 3.10
        image_uri: docker://rocm/pytorch:rocm6.2_ubuntu22.04_py3.10_pytorch_release_2.3.0@sha256:931d3e3dcebe6c6fab84adf16cfca3e1d1449100df7c881a46fccd06f6c9bc1c
      - pytorch: 2.4.0
        accelerator: rocm/6.3.3
        python: 3.12
        image_uri: docker://rocm/pytorch:rocm6.3.3_ubuntu24.04_py3.12_pytorch_release_2.4.0@sha256:6c798857b2c9526b44ba535710b93a1737546acea79b53a93c646195c272f1d5
      - pytorch: 2.6.0
        accelerator: rocm/6.4.1
        python: 3.12
        image_uri: docker://rocm/pytorch:rocm6.4.1_ubuntu24.04_py3.12_pytorch_release_2.6.0@sha256:c76af9bfb1c25b0f40d4c29e8652105c57250bf018d23ff595b06bd79666fdd7
      - pytorch: 2.7.1
        accelerator: rocm/7.0
        python: 3.12
        image_uri: docker://rocm/pytorch:rocm7.0_ubuntu24.04_py3.12_pytorch_release_2.7.1@sha256:e9e3cd3a8e8b1450d884a2786977cbd822784ea73772c04c91505c0b0abe3843
      - pytorch: 2.8.0
        accelerator: rocm/7.0
        python: 3.12
        image_uri: docker://rocm/pytorch:rocm7.0_ubuntu24.04_py3.12_pytorch_release_2.8.0@sha256:f6095568e49a2d2f808188920e45f8270a15b9c3f1a7ee49cadb2420e5cf3543
      - pytorch: 2.9.1
        accelerator: rocm/7.2.4
        python: 3.12
        image_uri: docker://rocm/pytorch:rocm7.2.4_ubuntu24.04_py3.12_pytorch_release_2.9.1@sha256:7fe531fa185af260352fe7fbb3fa64ad749abe72adf0600a648c4692801b125a
      - pytorch: 2.10.0
        accelerator: rocm/7.2
        python: 3.12
        image_uri: docker://rocm/pytorch:rocm7.2_ubuntu24.04_py3.12_pytorch_release_2.10.0@sha256:bcb2efa1d43f66cc59fa45a1975d621a50b2b06d21a2abdfa2ba821ab32763e4
      - pytorch: 2.12.0
        accelerator: rocm/7.14.1
        python: 3.12
        image_uri: docker://rocm/pytorch:rocm7.14.1_ubuntu24.04_py3.12_pytorch_release_2.12.0@sha256:cc9b00f90b85c97b015b040fa55c8d1b404b7cacc6ad57d74ee3451c97508da1
        accelerator_version: any  # what its torch reports is not known
      - pytorch: 2.13.0
        accelerator: rocm/10.0
        python: 3.14
        image_uri: docker://rocm/pytorch:rocm10.0_ubuntu26.04_py3.14_pytorch_release_2.13.0@sha256:3174cb7061d94c427da96c0edef4adea28046fa3f3b2ff3948dc4e995665ff8c

  # From FZJ-JSC/CARAML@59cba3e4f2, which runs 24.02 on aarch64 and 24.06 on x86_64. The versions of 25.12 are from
  # NVIDIA's release notes, and those of 26.10 from public GitHub files whose repositories were not identified.
  - group: ngc
    short_name: true
    include:
      - pytorch: 2.3.0
        accelerator: cuda/12.3
        python: 3.10
        image_uri: docker://nvcr.io/nvidia/pytorch:24.02-py3
        suffix: -ngc-24.02
      - pytorch: 2.4.0
        accelerator: cuda/12.5
        python: 3.10
        image_uri: docker://nvcr.io/nvidia/pytorch:24.06-py3
        suffix: -ngc-24.06
      - pytorch: 2.10.0
        accelerator: cuda/13.1
        python: 3.12
        image_uri: docker://nvcr.io/nvidia/pytorch:25.12-py3
        suffix: -ngc-25.12
        short_name: false
      - pytorch: 2.15.0
        accelerator: cuda/13.4
        python: 3.12
        image_uri: docker://nvcr.io/nvidia/pytorch:26.10-py3
        suffix: -ngc-26.10
        short_name: false

  # From FZJ-JSC/CARAML@59cba3e4f2.
  - pytorch: 2.0
    accelerator: ipu/3.3.0
    python: 3.8
    image_uri: docker://graphcore/pytorch:3.3.0-ubuntu-20.04-20230703@sha256:7f65b5ff5bdc2dad3c112e45e380dc2549113d3eec181d4cf04df6a006cd42a4
    group: graphcore
    short_name: true

  # From determined-ai/determined@c1e9c6d7b8 and determined-ai/environments@71c41c73e6.
  - pytorch: 2.0.1
    accelerator: rocm/5.6
    python: 3.8
    image_uri: docker://determinedai/environments:rocm-5.6-pytorch-2.0-tf-2.10-rocm-ompi-0.33.1
    group: determined
    suffix: -determined-0.33.1

  # From Lumi-supercomputer/LUMI-EasyBuild-containers@af6fb1c5ab, under the same module names. The ROCm in a name is
  # the image's; the one that its torch was built for is known for two of them.
  - group: lumi
    profile: lumi
    hide_upstream: true
    python: 3.12
    accelerator_version: any
    include:
      - pytorch: 2.2.0
        accelerator: rocm/5.6.1
        accelerator_version: 5.6
        python: 3.10
        suffix: -singularity-20240208
        sources: lumi-pytorch-rocm-5.6.1-python-3.10-pytorch-v2.2.0-dockerhash-f421797bd407.sif
        optional_binds: [/usr/lib64/libjansson.so.4]
      - pytorch: 2.2.2
        accelerator: rocm/5.7.3
        suffix: -singularity-20240923
        sources: lumi-pytorch-rocm-5.7.3-python-3.12-pytorch-v2.2.2-dockerhash-b0bb3b4ea779.sif
        optional_binds: [/usr/lib64/libjansson.so.4]
      - pytorch: 2.3.0
        accelerator: rocm/6.2.0
        python: 3.10
        suffix: -singularity-20241007
        sources: lumi-pytorch-rocm-6.2.0-python-3.10-pytorch-v2.3.0-dockerhash-187f41102477.sif
        optional_binds: [/usr/lib64/libjansson.so.4]
      - pytorch: 2.3.1
        accelerator: rocm/6.0.3
        suffix: -singularity-20240923
        sources: lumi-pytorch-rocm-6.0.3-python-3.12-pytorch-v2.3.1-dockerhash-2c1c14cafd28.sif
        optional_binds: [/usr/lib64/libjansson.so.4]
      - pytorch: 2.4.1
        accelerator: rocm/6.1.3
        suffix: -singularity-20241007
        sources: lumi-pytorch-rocm-6.1.3-python-3.12-pytorch-v2.4.1-dockerhash-04f2083a6cb0.sif
        optional_binds: [/usr/lib64/libjansson.so.4]
      - pytorch: 2.4.1
        accelerator: rocm/6.1.3
        suffix: -singularity-20241125
        sources: lumi-pytorch-rocm-6.1.3-python-3.12-pytorch-v2.4.1-dockerhash-64804c7ab71a.sif
        optional_binds: [/usr/lib64/libjansson.so.4]
      - pytorch: 2.5.1
        accelerator: rocm/6.2.3
        suffix: -singularity-20241125
        sources: lumi-pytorch-rocm-6.2.3-python-3.12-pytorch-v2.5.1-dockerhash-4d68a29c872e.sif
        optional_binds: [/usr/lib64/libjansson.so.4]
      - pytorch: 2.6.0
        accelerator: rocm/6.2.4
        suffix: -singularity-20250326
        sources: lumi-pytorch-rocm-6.2.4-python-3.12-pytorch-v2.6.0-dockerhash-33fb441e91f5.sif
      - pytorch: 2.6.0
        accelerator: rocm/6.2.4
        suffix: -singularity-20250404
        sources: lumi-pytorch-rocm-6.2.4-python-3.12-pytorch-v2.6.0-dockerhash-36e16fb5b67b.sif
      - pytorch: 2.6.0
        accelerator: rocm/6.2.4
        suffix: -singularity-20250410
        sources: lumi-pytorch-rocm-6.2.4-python-3.12-pytorch-v2.6.0-dockerhash-ef203c810cc9.sif
      - pytorch: 2.7.0
        accelerator: rocm/6.2.4
        suffix: -singularity-20250527
        sources: lumi-pytorch-rocm-6.2.4-python-3.12-pytorch-v2.7.0-dockerhash-2a550b31226f.sif
      - pytorch: 2.7.1
        accelerator: rocm/6.2.4
        suffix: -singularity-20250827
        sources: lumi-pytorch-rocm-6.2.4-python-3.12-pytorch-v2.7.1-dockerhash-0d479e852886.sif
      - pytorch: 2.5.0
        version: 20240801
        accelerator: rocm/6.2.0
        suffix: -singularity-20241007
        short_name: true
        sources: lumi-pytorch-rocm-6.2.0-python-3.12-pytorch-20240801-vllm-c7a3a47-dockerhash-cc0735b521cd.sif
        optional_binds: [/usr/lib64/libjansson.so.4]
      - pytorch: 2.6.0
        version: 20240918
        accelerator: rocm/6.2.1
        accelerator_version: 6.2
        suffix: -singularity-20241007
        short_name: true
        sources: lumi-pytorch-rocm-6.2.1-python-3.12-pytorch-20240918-vllm-4075b35-dockerhash-3cad1babc4b8.sif
        optional_binds: [/usr/lib64/libjansson.so.4]

  # The image of Lumi-supercomputer/LUMI-AI-Guide@a7e33871ec, built from lumi-ai-factory/laifs-container-recipes
  # (versions from 7fa959c612). It has its own libfabric and libcxi. The guide dropped NCCL_SOCKET_IFNAME for it
  # (fdd8d96), and sets FI_MR_CACHE_MONITOR against hangs (pull request 118). SLURM_MPI_TYPE is what the guide's module
  # lumi-aif-singularity-bindings sets, by a public GitHub file whose repository was not identified.
  - group: lumi
    profile: lumi
    pytorch: 2.10.0
    accelerator: rocm/7.0
    python: 3.12
    suffix: -multitorch-20260415
    sources: lumi-multitorch-full-u24r70f21m50t210-20260415_130625.sif
    image_dirs: [/appl/local/laifs/containers/lumi-multitorch-u24r70f21m50t210-20260415_130625]
    image_python: /opt/venv/bin/python3
    multinode_env: {FI_MR_CACHE_MONITOR: userfaultfd}
    modextravars: {SLURM_MPI_TYPE: pmi2}
    without:
      image_dirs: /appl/local/containers/easybuild-sif-images
      optional_binds: [/opt/cray, /usr/lib64/libcxi.so.1]
      multinode_env: NCCL_SOCKET_IFNAME

# For one recent entry each of CPU, CUDA and ROCm.
addons:
  - name: Transformers
    version: 5.27.1
    when: &newest
      - {group: wheels, pytorch: 2.13.0, accelerator: cpu}
      - {group: pytorch, pytorch: 2.14.0}
      - {group: rocm, pytorch: 2.12.0}
    homepage: https://github.com/huggingface/transformers
    description: Hugging Face's Transformers and Accelerate, on top of a PyTorch container.
    pip_requirements: [transformers==5.27.1, accelerate==1.16.0]

  - name: Lightning
    version: 2.6.6
    when: *newest
    homepage: https://github.com/Lightning-AI/pytorch-lightning
    description: The Lightning training framework, on top of a PyTorch container.
    pip_requirements: [lightning==2.6.6]

  - name: JupyterLab
    version: 4.7.0
    when: *newest
    homepage: https://jupyter.org
    description: JupyterLab, whose Python kernel runs in a PyTorch container.
    pip_requirements: [jupyterlab==4.7.0]

  # These are compiled from sdists; see docs/compiling.md. Each setting follows from the package's own setup.py.
  - name: DeepSpeed
    version: 0.20.4
    when: &compiling
      - {group: wheels, pytorch: 2.13.0, accelerator: cpu}
      - {group: wheels, pytorch: 2.16.0, accelerator: cuda}
      - {group: rocm, pytorch: 2.12.0}
    homepage: https://www.deepspeed.ai
    description: DeepSpeed with its Adam optimizers compiled, on top of PyTorch.
    pip_requirements: [deepspeed==0.20.4]
    pip_compile: [deepspeed]
    pip_env: {DS_BUILD_CPU_ADAM: 1, DS_ENABLE_NINJA: 1}

  - name: PyG-extensions
    version: 2.1.2
    when: *compiling
    homepage: https://pyg.org
    description: torch-scatter, torch-sparse, torch-cluster and torch-spline-conv, for PyTorch Geometric.
    pip_requirements: [torch-scatter==2.1.2, torch-sparse==0.6.18, torch-cluster==1.6.3, torch-spline-conv==1.2.2]
    pip_compile: [torch-scatter, torch-sparse, torch-cluster, torch-spline-conv]
    unverified: of its packages only torch-scatter has been built, and only for CPUs

  - name: flash-attention
    version: 2.8.3.post2
    when: {group: wheels, pytorch: 2.16.0, accelerator: cuda}
    homepage: https://github.com/Dao-AILab/flash-attention
    description: FlashAttention-2, on top of PyTorch. It needs a GPU of compute capability 8.0 or later.
    pip_requirements: [flash-attn==2.8.3.post2]
    pip_compile: [flash-attn]
    pip_build_requirements: [packaging, psutil]
    pip_env:
      FLASH_ATTENTION_FORCE_BUILD: "TRUE"  # or it would download a wheel from GitHub
      NVCC_THREADS: 1  # each thread uses as much memory as a parallel job
    unverified: it has never been built

overrides:
  # DeepSpeed detects the build host's accelerator, and later ignores ops built for another one. ROCm is also 'cuda'.
  - when: {addon: DeepSpeed, accelerator: cpu}
    pip_env: {DS_ACCELERATOR: cpu}
  - when: {addon: DeepSpeed, accelerator: [cuda, rocm]}
    pip_env: {DS_ACCELERATOR: cuda, DS_BUILD_FUSED_ADAM: 1}
    unverified: it has been built only for CPUs
  - when: {addon: DeepSpeed, accelerator: cuda}
    pip_requirements: [nvidia-ml-py]
    reason: its setup.py adds this for CUDA, and its published metadata does not declare it
