"""The compare strategy: equal training for every candidate, then a final fit of the best."""
