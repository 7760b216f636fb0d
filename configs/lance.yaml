# Both sets of Lance's released weights: stage mot has those for pictures, and mot_video those for videos.
model: bytedance-research/Lance
