"""The training step and loop, which know neither Ray nor MLflow."""
