"""`automed evaluate`: the metrics of exported bundles on an external data set."""
