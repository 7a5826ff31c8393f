"""The Python API: one function per CLI command.

Each function imports its dependencies when called, and torch only after the cheap checks. Thus
`--help` and invalid input return immediately, and `predict` never imports torch or Ray.
"""
