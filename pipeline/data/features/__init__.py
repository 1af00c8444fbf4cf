"""From raw columns to table rows and scaled numbers. kinds.py lists the kinds of feature."""
