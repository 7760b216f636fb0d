"""Converts rollouts to the format that verl-omni's trainer reads."""

from typing import Any

from torch import Tensor

from stagegraph.client import Rollouts

RENAMED = {"trajectory_latents": "all_latents", "trajectory_timesteps": "all_timesteps"}


def diffusion_outputs(rollouts: Rollouts, global_steps: int | None = None) -> list[dict[str, Any]]:
    """Returns the arguments of a `DiffusionOutput` for each row. `global_steps` defaults to the weights version."""
    outputs = []
    for row in range(len(rollouts.image)):
        fields: dict[str, Any] = {"negative_prompt_embeds": None, "negative_prompt_embeds_mask": None}
        fields |= {RENAMED.get(name, name): t[row] for name, t in vars(rollouts).items() if isinstance(t, Tensor)}
        del fields["seeds"]
        for name in ("prompt_embeds", "negative_prompt_embeds"):  # the trainer pads them to its own length
            if (mask := fields[f"{name}_mask"]) is not None:
                fields[name], fields[f"{name}_mask"] = fields[name][mask == 1], mask[mask == 1]
        fields["global_steps"] = rollouts.weights_version if global_steps is None else global_steps
        image, log_probs = fields.pop("image"), fields.pop("trajectory_log_probs", None)
        outputs.append(
            {"diffusion_output": image, "log_probs": log_probs, "stop_reason": "completed", "extra_fields": fields}
        )
    return outputs
