"""Weight updates and LoRAs, for any denoiser."""
