"""The result and the HTML page of `automed inspect`, which analyzes data without training."""
