"""Encoders of tiles: the interface, Curriculum I and its trainer, and pretrained networks."""
