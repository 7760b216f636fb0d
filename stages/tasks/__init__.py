"""The tasks that are not in `stages.contract`. Imports no torch."""
