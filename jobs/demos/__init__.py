"""`crossfuse demo`, and its data."""
