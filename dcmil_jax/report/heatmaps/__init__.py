"""Heatmaps, galleries, the viewer page and QuPath files, drawn from tile scores."""
