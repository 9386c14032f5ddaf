"""Many runs: grids, cells, references, tiles, threads, devices and checkpoints."""
