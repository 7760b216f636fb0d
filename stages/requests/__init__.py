"""Each task's fields, and the messages that its flow sends. Imports no torch."""
