# Several processes on the CPU, to try out what will run on GPUs.
accelerator: cpu
devices: 2
