"""This process and its machine: memory, hardware, library versions and limits."""
