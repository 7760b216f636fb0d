"""The operator's settings: their schema, config files and presets."""
