"""Reads whole slide images, masks their tissue and extracts aligned tiles."""
