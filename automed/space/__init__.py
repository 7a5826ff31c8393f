"""Search spaces: a training config with distributions at its leaves."""
