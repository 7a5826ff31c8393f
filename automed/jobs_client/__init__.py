"""Job files, and their submission through Ray's Jobs API."""
