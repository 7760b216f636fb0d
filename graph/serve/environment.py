"""The environment variables of replicas. A local Ray gives them to all its workers, which can then share imports."""

import os

from graph.serve.packets import GRPC_BYTES

# For both ends of a call to a stage: one event loop, which saves a change of thread for each message, and room in gRPC.
REQUIRED = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2 * GRPC_BYTES),
}
DEFAULTS = {
    "OMP_WAIT_POLICY": "PASSIVE",  # spinning threads would starve the other stages
    "MALLOC_ARENA_MAX": "2",  # glibc keeps up to 64 MB of freed memory in each, and would make one for each thread
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",  # the bars would garble the log
    "TQDM_DISABLE": "1",
}
DIRECT_INGRESS = "STAGEGRAPH_DIRECT_INGRESS"  # a local Ray sets it


def wants_direct_ingress() -> bool:
    """Whether the ingress is to listen on the API's port itself, in place of Serve's proxy."""
    return os.environ.get(DIRECT_INGRESS) == "1"


def replica_environment() -> dict[str, str]:
    return {name: os.environ.get(name, default) for name, default in DEFAULTS.items()} | REQUIRED
