"""Reads a command's requests from its arguments or from a prompts file (text, JSONL, CSV or TSV)."""

import csv
import io
import json
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from stages.errors import BadSetup

ROUTES = {
    "images": "/v1/images/generations",
    "speech": "/v1/audio/speech",
    "video": "/v1/videos/sync",
    "text": "/v1/chat/completions",
}
TEXT_FIELDS = {"prompt", "negative_prompt", "instructions", "ref_text", "voice", "model", "image"}
Row = dict[str, Any]


def read_requests(args: Namespace) -> list[Row]:
    """Returns one row of fields for each request. A row's own fields override those of --set."""
    rows = read_file(args.prompts) if args.prompts else [{"prompt": args.prompt}]
    return [read_fields(args.set) | row for row in rows]


def read_fields(assignments: Sequence[str]) -> Row:
    for assignment in (assignment for assignment in assignments if "=" not in assignment):
        raise BadSetup(f"--set: must be FIELD=VALUE, got {assignment!r}")
    return {
        name: _parse_value(name, value) for name, _, value in (assignment.partition("=") for assignment in assignments)
    }


def body_for(task: str, row: Row) -> Row:
    rest, prompt = {name: value for name, value in row.items() if name != "prompt"}, row["prompt"]
    named: dict[str, Row] = {"speech": {"input": prompt}, "text": {"messages": [{"role": "user", "content": prompt}]}}
    return rest | named.get(task, {"prompt": prompt})


def read_file(path: Path) -> list[Row]:
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadSetup(f"{path}, line {line}: is neither UTF-8 nor UTF-16; save the file as UTF-8") from None
    lines, rows = io.StringIO(text, newline=None).readlines(), []
    for number, row in (
        _read_table(path, lines) if path.suffix.lower() in (".csv", ".tsv") else _read_lines(path, lines)
    ):
        if not isinstance(row, dict) or not isinstance(row.get("prompt"), str):
            raise BadSetup(f"{path}, line {number}: has no prompt")
        rows.append(row)
    if not rows:
        raise BadSetup(f"{path}: has no prompts")
    return rows


def _read_lines(path: Path, lines: list[str]) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines, 1):
        if line := line.strip().lstrip("\ufeff"):
            try:
                yield number, json.loads(line) if path.suffix.lower() in (".jsonl", ".json") else {"prompt": line}
            except ValueError as error:
                raise BadSetup(f"{path}, line {number}: must be one JSON object ({error})") from None


def _read_table(path: Path, lines: list[str]) -> Iterator[tuple[int, Row]]:
    header = next((line for line in lines if line.strip()), "")
    reader, names = csv.reader(lines, delimiter=max(",;\t", key=header.count), skipinitialspace=True), list[str]()
    for cells in ([cell.strip() for cell in row] for row in reader):
        if any(cells) and not names:
            if "prompt" not in (names := [cell.lower() for cell in cells]):
                raise BadSetup(f"{path}, line {reader.line_num}: the first row must name a column prompt")
        elif any(cells[len(names) :]):
            raise BadSetup(f"{path}, line {reader.line_num}: has more cells than the header; quote the prompt")
        elif any(cells):
            yield (
                reader.line_num,
                {name: _parse_value(name, cell) for name, cell in zip(names, cells, strict=False) if cell},
            )


def _parse_value(name: str, text: str) -> Any:
    try:
        return text if name in TEXT_FIELDS else json.loads(text)
    except ValueError:
        return text
