"""The config: its schema, reading a file, and overrides."""
