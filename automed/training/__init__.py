"""The training loop, in plain PyTorch. It is independent of Ray, Optuna and the run store."""
