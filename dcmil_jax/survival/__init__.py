"""Survival models: the interface, the trainer of Curriculum II, and the comparison methods."""
