"""Saving and loading a run's state, and starting from an earlier model's."""
