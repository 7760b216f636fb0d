# Lance's image weights alone: image generation, editing and understanding.
model: bytedance-research/Lance/Lance_3B
