"""These tests need the cluster of `make slurm-start`, and are collected by `make test-slurm`."""

import os

collect_ignore_glob = [] if os.environ.get("CARDCP_TEST_SLURM") else ["test_*.py"]
