"""Reads clinical tables and split files into patients, outcomes and folds."""
