# A chat model with text-to-speech: each answer is spoken while it is being generated. It runs on a CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
speech_model: piper
colocate: auto # those of the voice's stages that share a device run in one process
kv_cache_tokens: 16384
