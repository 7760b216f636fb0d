"""Compares the optimised path's error against float32 with that of the libraries' own bfloat16 forward pass.

`python -m benchmarks.accuracy` exits with 1 if, at any step, our error is more than twice theirs.
"""

import argparse

from benchmarks.common import RELEASED, nvidia_smi
from stages.families import open_model
from tests.support.measuring import show
from tests.support.models.glm_accuracy import worst_ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=RELEASED)
    parser.add_argument("--real-weights", action="store_true", help="load the checkpoint's weights, not random ones")
    parser.add_argument("--side", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=6)
    args = parser.parse_args()
    show("device", gpu=nvidia_smi("name") or "CPU")
    ratio = worst_ratio(open_model(args.model, dummy=not args.real_weights), args.side, args.steps)
    raise SystemExit(not ratio <= 2)


if __name__ == "__main__":
    main()
