"""The chat completions route."""
