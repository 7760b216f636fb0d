"""The operator's settings for scaling."""

from pydantic import BaseModel, ConfigDict, Field


class ScalingKeys(BaseModel):
    """Under `stages.<name>`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    num_replicas: int = Field(default=1, ge=1)


class ClusterKeys(BaseModel):
    """At the top level."""

    ingress_replicas: int = Field(default=1, ge=1)
