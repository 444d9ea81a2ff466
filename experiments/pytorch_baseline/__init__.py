"""DC-MIL in PyTorch, written from the method's description, as the benchmark's baseline.

Layers have the names of the authors' checkpoints, so those load. The published mode works as the
authors' release does, and the tuned mode uses PyTorch's optimizations. Neither augments tiles.
"""
