"""`stagegraph generate`: offline batch generation, which can be resumed.

An output file is named after a hash of its request and is renamed into place once complete, so a rerun skips it.
"""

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
from typing import Any

import httpx
from tqdm import tqdm

from stagegraph.cli.fingerprints import Fingerprints, sources
from stagegraph.cli.prompts import ROUTES, Row, body_for, read_requests
from stagegraph.pipeline import Pipeline, RequestError, as_url, is_url
from stages.errors import BadSetup


class TruncatedOutputError(ValueError):
    """The model stopped before the end of its result."""


def run(args: Namespace) -> int:
    requests, settings = read_requests(args), {"aligner": "none"} | args.settings
    if args.task != "speech" and not settings.keys() & {"model", "config"}:
        settings.setdefault("speech_model", "none")  # so that the demo's images need no download
    fingerprints = Fingerprints(settings, args.out)
    main = next(iter(fingerprints.models.values()))
    task = args.task or next(task for task in ROUTES if task in main.tasks)
    rows, seen = dict[str, Row](), collections.Counter[str]()
    for row in requests:
        key = hashlib.sha256(json.dumps(fingerprints.of(task, row), sort_keys=True).encode()).hexdigest()
        seen[key] += 1
        slug = "-".join(re.findall(r"\w+", row["prompt"].lower()))[:40]
        rows[f"{slug}-{hashlib.sha256(f'{key}{seen[key]}'.encode()).hexdigest()[:10]}"] = row
    args.out.mkdir(parents=True, exist_ok=True)
    present = {path.stem for path in args.out.iterdir() if path.suffix != ".part"}
    missing = {name: row for name, row in rows.items() if name not in present or _has_remote_source(row)}
    done = len(rows) - len(missing)
    failed = _generate_all(args, settings, task, missing, done) if missing else 0
    print(f"{len(missing) - failed} made, {done} already there, {failed} failed, in {args.out}")
    return int(failed > 0)


def _has_remote_source(row: Row) -> bool:
    """The file at a URL may have changed since the last run."""
    return any(is_url(name) and not name.startswith("data:") for name in sources(row))


def _generate_all(args: Namespace, settings: dict[str, Any], task: str, rows: dict[str, Row], done: int) -> int:
    """Runs the rows concurrently, and returns how many failed."""
    failed = 0
    with ThreadPoolExecutor(args.concurrency) as pool, Pipeline(**settings) as pipeline:
        calls = {pool.submit(_generate, pipeline, task, row, args.out / name): row for name, row in rows.items()}
        try:
            for call in tqdm(as_completed(calls), total=len(rows) + done, initial=done, unit="prompt", disable=None):
                try:
                    tqdm.write(str(call.result()))
                except (RequestError, FileNotFoundError, IsADirectoryError, ValueError) as error:
                    failed += 1
                    cause = getattr(error, "message", error)
                    tqdm.write(f"stagegraph: {calls[call]['prompt'][:60]!r}: {cause}", sys.stderr)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    return failed


def _generate(pipeline: Pipeline, task: str, row: Row, stem: Path) -> Path:
    route = "/v1/images/edits" if task == "images" and "image" in row else ROUTES[task]
    if task == "images" and row.get("response_format", "b64_json") != "b64_json":
        raise BadSetup("response_format: pictures are saved as files; choose their kind with output_format")
    reply = pipeline.post(route, **_body(task, row))
    answer: Row = reply.json() if task in ("images", "text") else {"seed": int(reply.headers["x-seed"])}
    _raise_if_truncated(task, row, reply)
    if task == "images":
        kind, files = answer["output_format"], [base64.b64decode(item["b64_json"]) for item in answer["data"]]
    elif task == "text":
        kind, files = "txt", [str(choice["message"]["content"]).encode() for choice in answer["choices"]]
    else:
        kind, files = "mp4" if task == "video" else row.get("response_format", "wav"), [reply.content]
    paths = [Path(f"{stem}{f'.{index}' if index else ''}.{kind}") for index in range(len(files))]
    record = {**row, "seed": answer["seed"], "files": [path.name for path in paths]}
    if notice := answer.get("notice"):
        record["notice"] = notice
        tqdm.write(f"stagegraph: {row['prompt'][:60]!r}: {notice}", sys.stderr)
    with (stem.parent / "index.jsonl").open("ab", buffering=0) as index:
        index.write(json.dumps(record).encode() + b"\n")
    # the first file is written last, since it marks the row as done
    for path, content in reversed(list(zip(paths, files, strict=True))):
        with (part := Path(f"{path}.part")).open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        part.replace(path)
    return paths[0]


def _body(task: str, row: Row) -> Row:
    """Builds the request body. For the text task, the row's images and videos go into the chat message."""
    body = body_for(task, row)
    if task == "text" and body.keys() & {"image", "video"}:
        given = {kind: as_url(body.pop(kind, [])) for kind in ("image", "video")}
        parts = [{kind: url} for kind, urls in given.items() for url in (urls if isinstance(urls, list) else [urls])]
        body["messages"] = [{"role": "user", "content": [*parts, {"text": row["prompt"]}]}]
    return body


def _raise_if_truncated(task: str, row: Row, reply: httpx.Response) -> None:
    """Raises if the output was truncated, unless the row asked for that by limiting its answer's tokens."""
    if reply.headers.get("x-audio-truncated") == "true":
        raise TruncatedOutputError("the speech was cut off before the end of its text; raise or remove max_new_tokens")
    reasons = [choice["finish_reason"] for choice in reply.json()["choices"]] if task == "text" else []
    if "length" in reasons and row.keys().isdisjoint(("max_tokens", "max_completion_tokens")):
        raise TruncatedOutputError("the answer was cut off at the model's default length; set max_tokens")
