"""Presenting runs and datasets: terminal output, the HTML report and the inspection page."""
