# Preset voices with style instructions. The -Base model clones voices, and -VoiceDesign makes one from a description.
model: Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice
colocate: auto # stages that share a device run in one process
