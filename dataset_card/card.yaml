# `kcur build` generates the dataset card from this file, the manifest and the verification records.
pretty_name: kernel-curriculum starter
license: apache-2.0
description: >-
  The starter tasks are small, model-written PyTorch reference programs for trying kcur.
  Each config's source is listed under "Sources and license".
sources:
  - title: kernel-curriculum starter tasks
    authors: the kernel-curriculum project
    url: null
    license: apache-2.0
    revision: null
    note: >-
      These tasks are model-written, and their ops are model-labelled. They are examples for trying kcur:
      small enough to run on a CPU, and too small for timing kernels. They do not come from CUDA-Agent-Ops-6K,
      KernelBench or the Kernel RLM curriculum. The easy-first order is the model's estimate of how hard
      each kernel is to write, not a measurement.
    # manifest.json attributes the starter configs to this source. The empty list keeps it from applying to new configs.
    configs: []
  # If you add tasks, list their source too:
  # - title: My tasks
  #   authors: Author names
  #   url: null
  #   license: apache-2.0
  #   configs: [my_config]
changes: []
