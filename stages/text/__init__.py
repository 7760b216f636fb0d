"""Chat requests to a model that answers in text: their fields, their messages, and their replies."""
