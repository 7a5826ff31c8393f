"""Metrics, their confidence intervals, calibration, and significance tests.

The modules compute on NumPy arrays and know nothing about runs, files or PyTorch.

docs/architecture.md lists the steps to add a metric.
"""
