"""The presets of `init`, as YAML files."""
