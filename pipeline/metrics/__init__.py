"""Metrics that merge across workers, and confidence intervals. catalog.py lists them."""
