# Every GPU of each node, one process for each.
accelerator: gpu
devices: auto
