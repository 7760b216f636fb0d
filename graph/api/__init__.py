"""The OpenAI-compatible HTTP API. A route parses the wire format, runs a task and formats its outputs."""
