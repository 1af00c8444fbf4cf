"""The HTTP server: a supervisor that follows the registry, and workers that score."""
