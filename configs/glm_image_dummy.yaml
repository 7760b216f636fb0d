# GLM-Image at its released sizes with random weights: real speed and memory, no download, noise for pictures.
model: zai-org/GLM-Image
load_format: dummy
