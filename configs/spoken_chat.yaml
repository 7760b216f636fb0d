# A chat model whose answers a voice speaks while they are being written. It runs on a CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
speech_model: piper
kv_cache_tokens: 16384
