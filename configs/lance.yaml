# Both of Lance's released checkpoints: the stage `mot` loads the image weights, and `mot_video` the video weights.
model: bytedance-research/Lance
