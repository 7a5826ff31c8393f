"""Errors, configuration, logging, units and parallelism. Every other package may import these."""
