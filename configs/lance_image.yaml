# Lance's image weights alone: pictures, edits and answers about pictures.
model: bytedance-research/Lance/Lance_3B
