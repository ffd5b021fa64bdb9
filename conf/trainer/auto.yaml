accelerator: auto  # a CUDA device if there is one
