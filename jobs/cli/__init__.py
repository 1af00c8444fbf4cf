"""The command line: parsing arguments, and printing results."""

from crossfuse.jobs.cli.app import main

__all__ = ["main"]
