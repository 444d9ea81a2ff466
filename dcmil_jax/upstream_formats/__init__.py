"""Converters from the file formats of the DC-MIL authors' code."""
