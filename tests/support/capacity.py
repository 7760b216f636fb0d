"""The split of a cluster's GPUs between GLM-Image's stages that gives the most images a second."""

# Seconds of a replica for one picture, from docs/reference/performance.md.
# The AR's is 1,281 passes of 5.11 ms for a batch of 16.
STAGE_S = {"ar": 1281 * 0.00511 / 16, "dit": 9.27, "vae": 0.08}


def best_replicas(gpus: int) -> tuple[dict[str, int], str, float]:
    """The best replicas for each stage, the stage that then limits, and its pictures a second."""
    replicas = dict.fromkeys(STAGE_S, 1)
    while True:
        slowest = min(replicas, key=lambda stage: replicas[stage] / STAGE_S[stage])
        if sum(replicas.values()) == gpus:
            return replicas, slowest, replicas[slowest] / STAGE_S[slowest]
        replicas[slowest] += 1
