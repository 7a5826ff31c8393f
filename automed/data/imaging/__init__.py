"""Decodes image files, and preprocesses them into a model's input pixels."""
