# GLM-Image at its released size with random weights: real speed and memory use, and no download. The images are noise.
model: zai-org/GLM-Image
load_format: dummy
