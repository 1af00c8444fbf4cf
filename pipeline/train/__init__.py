"""Sharded tables, the training loop and its launch on Ray."""
