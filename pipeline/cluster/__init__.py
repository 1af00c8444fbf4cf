"""Ray: starting it, launching workers, and recovering when they fail."""
