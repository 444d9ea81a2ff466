"""The modules of `experiments.benchmark`."""
