"""Exporting the trials and ensembles of a run as bundles."""
