"""Weight updates and LoRAs, for any trainable stage."""
