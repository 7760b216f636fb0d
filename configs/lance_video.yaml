# Lance's video weights alone. They then serve the image tasks too.
model: bytedance-research/Lance/Lance_3B_Video
