"""Videos as they come in and go out, for any model."""
