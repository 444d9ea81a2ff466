"""DeviceMesh, processes, threads, files and checkpoints."""
