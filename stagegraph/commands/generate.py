"""`stagegraph generate`. A file's name stands for its request, and it gets that name only once it is whole."""

import base64
import collections
import hashlib
import json
import os
import re
import sys
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from tqdm import tqdm

from stagegraph.commands.prompts import ROUTES, Row, body_for, read_requests
from stagegraph.pipeline import Pipeline, RequestError
from stages.errors import BadSetup


def run(args: Namespace) -> int:
    rows, seen = dict[str, Row](), collections.Counter[str]()
    for row in read_requests(args):
        seen[key := json.dumps([args.settings, args.task, row], sort_keys=True)] += 1
        words = "-".join(re.findall(r"\w+", row["prompt"].lower()))[:40]
        rows[f"{words}-{hashlib.sha256(f'{key}{seen[key]}'.encode()).hexdigest()[:10]}"] = row
    args.out.mkdir(parents=True, exist_ok=True)
    done = {path.stem for path in args.out.iterdir() if path.suffix != ".part"} & rows.keys()
    failed = _make_all(args, {name: row for name, row in rows.items() if name not in done}, len(done))
    print(f"{len(rows) - len(done) - failed} made, {len(done)} already there, {failed} failed, in {args.out}")
    return int(failed > 0)


def _make_all(args: Namespace, rows: dict[str, Row], done: int) -> int:
    """How many failed."""
    if not rows:
        return 0
    settings, failed = {"aligner": "none"} | args.settings, 0
    if args.task != "speech" and not settings.keys() & {"model", "config"}:
        settings.setdefault("speech_model", "none")  # the demo's pictures need no download
    with ThreadPoolExecutor(args.concurrency) as pool, Pipeline(**settings) as pipeline:
        main = next(iter(pipeline.models.values()))
        task = args.task or next(task for task in ROUTES if getattr(main, task))
        calls = {pool.submit(_make, pipeline, task, row, args.out / name): row for name, row in rows.items()}
        try:
            for call in tqdm(as_completed(calls), total=len(rows) + done, initial=done, unit="prompt", disable=None):
                try:
                    tqdm.write(str(call.result()))
                except (RequestError, FileNotFoundError, ValueError) as error:
                    failed += 1
                    cause = getattr(error, "message", error)
                    tqdm.write(f"stagegraph: {calls[call]['prompt'][:60]!r}: {cause}", sys.stderr)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    return failed


def _make(pipeline: Pipeline, task: str, row: Row, stem: Path) -> Path:
    route = "/v1/images/edits" if task == "images" and "image" in row else ROUTES[task]
    if task == "images" and row.get("response_format", "b64_json") != "b64_json":
        raise BadSetup("response_format: pictures are saved as files; choose their kind with output_format")
    reply = pipeline.post(route, **body_for(task, row))
    answer: Row = reply.json() if task in ("images", "text") else {"seed": int(reply.headers["x-seed"])}
    if task == "images":
        kind, files = answer["output_format"], [base64.b64decode(item["b64_json"]) for item in answer["data"]]
    elif task == "text":
        kind, files = "txt", [str(choice["message"]["content"]).encode() for choice in answer["choices"]]
    else:
        kind, files = "mp4" if task == "video" else row.get("response_format", "wav"), [reply.content]
    paths = [Path(f"{stem}{f'.{index}' if index else ''}.{kind}") for index in range(len(files))]
    record = {**row, "seed": answer["seed"], "files": [path.name for path in paths]}
    with (stem.parent / "index.jsonl").open("ab", buffering=0) as index:
        index.write(json.dumps(record).encode() + b"\n")
    for path, content in reversed(list(zip(paths, files, strict=True))):  # the first says that all are there
        with (part := Path(f"{path}.part")).open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        part.replace(path)
    return paths[0]
