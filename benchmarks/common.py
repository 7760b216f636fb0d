"""What the benchmarks share: their arguments, loading stages in process, and querying the GPU."""

import argparse
import subprocess
from collections.abc import Sequence
from typing import Any

from graph.config.load import load_config
from graph.deploy.plan import plan_stages
from graph.runtime.served_models import ServedModels
from stages.core.step_loop import load_stage
from stages.families import open_model

RELEASED = "zai-org/GLM-Image"


def load_stages(settings: Sequence[str], *names: str) -> list[Any]:
    """Loads the named stages in this process, as the server would with the same KEY=VALUE arguments."""
    config = load_config(dict(setting.split("=", 1) for setting in settings))
    model = open_model(config.model, dummy=config.load_format == "dummy")
    plans = {each.spec.name: each for each in plan_stages(config, ServedModels({"model": model}))}
    return [load_stage(plans[name].spec, plans[name].options) for name in names]


def arguments(description: str | None, model: str = RELEASED) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=model, help="only its configs are read; the weights are random")
    parser.add_argument("--side", type=int, default=1024)
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="arguments as for the server")
    return parser


def settings_of(args: argparse.Namespace) -> list[str]:
    return [f"model={args.model}", "load_format=dummy", *args.set]


def nvidia_smi(field: str) -> str:
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits", "--id=0"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return ""
