"""The stages, and what lets one call of a pipeline run across them."""
