# Site profiles. Every matrix can use them. None has run on a GPU or on a real interconnect.
format: 1
extends: []

profiles:
  generic: {}

  # From Lumi-supercomputer/LUMI-EasyBuild-containers@af6fb1c5ab and Lumi-supercomputer/LUMI-AI-Guide@a7e33871ec.
  # The site supplies nothing: LUMI's images contain the plugin for RCCL. For another image, add network_plugin.
  lumi:
    image_dirs: [/appl/local/containers/easybuild-sif-images]
    optional_binds:
      - /var/spool/slurmd
      - /opt/cray
      - /usr/lib64/libcxi.so.1
      - /pfs
      - /scratch
      - /projappl
      - /project
      - /flash
      - /appl
    gpu_per_task: true
    multinode_env:
      NCCL_SOCKET_IFNAME: hsn0,hsn1,hsn2,hsn3
    modextravars:
      # Eight tasks on a node, each on the cores closest to its GPU.
      EBTORCH_CPU_BIND: "mask_cpu:\
        0x00fe000000000000,0xfe00000000000000,0x0000000000fe0000,0x00000000fe000000,\
        0x00000000000000fe,0x000000000000fe00,0x000000fe00000000,0x0000fe0000000000"
    overrides:
      # No profile sets it for later releases: it hung jobs with ROCm 7.0 (lumi-ai-factory/laifs-container-recipes#30).
      - when: {accelerator: rocm <6.2}
        multinode_env: {NCCL_NET_GDR_LEVEL: 3}
        reason: RCCL uses GPU-direct RDMA by itself only from ROCm 6.2

  # From HewlettPackard/shs-ccl-docs@438fcceae0, ccl_env.sh.
  # The site supplies the OFI plugin for NCCL or RCCL, in network_plugin. A GPU module that has none is rejected.
  slingshot:
    multinode_env:
      NCCL_NET: AWS Libfabric
      NCCL_SOCKET_IFNAME: hsn0,hsn1,hsn2,hsn3
      NCCL_CROSS_NIC: 1
      HSA_FORCE_FINE_GRAIN_PCIE: 1
      FI_MR_CACHE_MONITOR: userfaultfd
      FI_CXI_DISABLE_HOST_REGISTER: 1
      FI_CXI_DEFAULT_CQ_SIZE: 131072
      FI_CXI_DEFAULT_TX_SIZE: 2048
      FI_CXI_RX_MATCH_MODE: hybrid
      FI_CXI_RDZV_PROTO: alt_read
      FI_CXI_RDZV_EAGER_SIZE: 0
      FI_CXI_RDZV_THRESHOLD: 0
      FI_CXI_RDZV_GET_MIN: 0
    modextravars:
      # The alt_read protocol needs it.
      EBTORCH_SRUN_OPTIONS: --network=disable_rdzv_get

  # From job scripts for JSC's machines: FZJ-JSC/CARAML@59cba3e4f2 and interTwin-eu/itwinai.
  # The site supplies rdma-core on the node that installs. NCCL needs no plugin for InfiniBand.
  infiniband:
    # Without them in the image, NCCL silently falls back to TCP (NVIDIA/nccl#444).
    host_libraries: [libibverbs, librdmacm]
    multinode_env:
      NCCL_SOCKET_IFNAME: ib0
      GLOO_SOCKET_IFNAME: ib0
      NCCL_IB_TIMEOUT: 50
      NCCL_IB_RETRY_CNT: 10
      UCX_RC_TIMEOUT: 4s
      TORCH_NCCL_ASYNC_ERROR_HANDLING: 1

  # JUWELS, JUWELS Booster, JURECA-DC and JUSUF. JEDI has no suffix, so it uses infiniband. The site supplies the same.
  jsc:
    extends: infiniband
    master_addr_suffix: i
