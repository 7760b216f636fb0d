"""Loads the tokenizer that BAGEL and Lance keep beside their configs."""

import tempfile
from pathlib import Path
from typing import Any

from transformers import Qwen2Tokenizer


def load_tokenizer(folder: Path) -> Any:
    """Hides config.json from transformers, because it is not valid JSON in older copies of BAGEL."""
    with tempfile.TemporaryDirectory() as links:
        for file in folder.iterdir():
            if file.name != "config.json":
                Path(links, file.name).symlink_to(file)
        return Qwen2Tokenizer.from_pretrained(links)
