"""Checks that the demo's pixels and Piper's speech have the same bytes, seed for seed, as at other commits.

    python -m tests.golden.compare_checkouts COMMIT [COMMIT ...]

The bytes depend on the CPU and on the libraries' versions, so none are stored: each commit's code runs here, in this
environment, and is compared with the working tree's. The exit status is 1 if any differ.
"""

import argparse
import base64
import hashlib
import io
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

ROOT = Path(__file__).parents[2]  # this file also runs beside old checkouts, which have no tests.support
PROMPT = "a red circle above a blue square"
TEXT = "In 1863, Dr. Smith paid $4.50 for the lighthouse. Did he ever come back? He never did."
IMAGES = {
    "defaults": {"seed": 1},
    "greedy, two images": {"seed": 2, "n": 2, "temperature": 0},
    "cropped size": {"seed": 3, "size": "200x136", "num_inference_steps": 6},
    "no CFG": {"seed": 4, "guidance_scale": 1, "num_inference_steps": 6},
    "JPEG": {"seed": 5, "output_format": "jpeg", "num_inference_steps": 6},
}
SPEECH = {
    "defaults": {"seed": 1},
    "second voice": {"seed": 2, "voice": "john"},
    "faster PCM": {"seed": 3, "speed": 1.25, "response_format": "pcm"},
}


def print_digests():
    """Runs in a process of its own, with one checkout's code. It uses only the released API."""
    import stagegraph

    assert Path(stagegraph.__file__).parents[1].samefile("."), f"imported {stagegraph.__file__} from another checkout"
    outputs = {}
    with stagegraph.Pipeline(num_gpus=0, aligner="none") as pipeline:
        for name, fields in IMAGES.items():
            reply = pipeline.post("/v1/images/generations", prompt=PROMPT, response_format="b64_json", **fields)
            files = (io.BytesIO(base64.b64decode(item["b64_json"])) for item in reply.json()["data"])
            outputs[f"image, {name}"] = b"".join(Image.open(file).tobytes() for file in files)
        for name, fields in SPEECH.items():
            outputs[f"speech, {name}"] = pipeline.speech(TEXT, **fields)
    print(json.dumps({name: hashlib.sha256(data).hexdigest() for name, data in outputs.items()}))


def digests_of(checkout):
    with tempfile.TemporaryDirectory() as data:
        environment = os.environ | {"PYTHONPATH": str(checkout), "XDG_DATA_HOME": data}
        code = f"import runpy; runpy.run_path({__file__!r})['print_digests']()"
        printed = subprocess.check_output([sys.executable, "-c", code], cwd=checkout, env=environment, text=True)
    return json.loads(printed.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commits", nargs="+")
    commits, ours, failed = parser.parse_args().commits, digests_of(ROOT), False
    for commit in commits:
        with tempfile.TemporaryDirectory() as checkout:
            archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
            subprocess.run(["tar", "-x", "-C", checkout], input=archive, check=True)
            theirs = digests_of(checkout)
        different = [name for name in ours if ours[name] != theirs[name]]
        print(f"{commit}: {len(ours) - len(different)} of {len(ours)} are the same", *different, sep="\n  differs: ")
        failed |= bool(different)
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
