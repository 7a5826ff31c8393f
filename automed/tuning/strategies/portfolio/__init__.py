"""The portfolio strategy: linear probes, then diverse fine-tuning, then an ensemble."""
