"""How many of 16 sampled requests get the same prior tokens together as alone.

python -m benchmarks.company --set deterministic=true
"""

import dataclasses

import numpy as np

from benchmarks.common import arguments, load_stages, nvidia_smi, settings_of, show, usual_request

COUNT = 16


def main() -> None:
    args = arguments(__doc__).parse_args()
    [stage], usual = load_stages(settings_of(args), "ar"), usual_request(args.side)
    requests = [dataclasses.replace(usual, prompt="a " * seed + usual.prompt, seed=seed) for seed in range(COUNT)]
    alone = [stage.run_alone(request)[0].generated for request in requests]
    jobs, running = [stage.open(request) for request in requests], []
    for job in jobs:  # they join one by one, so each meets several batch sizes and places
        stage.start(job)
        running.append(job)
        stage.step(running)
    while running := [job for job in running if job.done < job.total]:
        stage.step(running)
    kept = sum(np.array_equal(job.outputs[0].generated, ids) for job, ids in zip(jobs, alone, strict=True))
    show("same tokens", card=nvidia_smi("name") or "CPU", kept=kept, of=COUNT, tokens=len(alone[0]), settings=args.set)


if __name__ == "__main__":
    main()
