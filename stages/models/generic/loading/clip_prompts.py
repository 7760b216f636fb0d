"""Long and weighted prompts for the pipelines whose only text encoders are CLIP's, as ComfyUI reads them.

A prompt is encoded in chunks of CLIP's 77 tokens, each by the pipeline's own `encode_prompt`. A token's weight scales
the distance of its embedding from the empty prompt's. compel reads another syntax, so it cannot be used for this.
"""

import inspect
import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stages.errors import BadRequest

PARENTHESIS_WEIGHT = 1.1
MAX_WEIGHT = 100
MAX_CHUNKS = 16
SHORT_PHRASE = 8  # tokens; a shorter phrase moves to the next chunk, and is not split
SYNTAX = re.compile(r"(\\[()]|[()])")
STATED_WEIGHT = re.compile(r":\s*([-+]?(?:\d{1,9}\.?\d{0,20}|\.\d{1,20}))\s*$")
LORA_TAG = re.compile(r"<(lora|lyco):[^<>]{1,200}>")
Phrase = tuple[str, float]


class Chunk(str):
    """Stands for a prompt in a call of `encode_prompt`. A guarded tokenizer answers it with these ids."""

    ids: list[int]
    weights: list[float]

    @classmethod
    def of(cls, tokens: Sequence[tuple[int, float]], tokenizer: Any) -> "Chunk":
        *start, end = tokenizer("").input_ids
        chunk, marked = cls("chunk"), [*((each, 1.0) for each in start), *tokens, (end, 1.0)]
        chunk.ids = [token for token, _ in marked]
        chunk.weights = [weight for _, weight in marked] + [1.0] * (tokenizer.model_max_length - len(marked))
        return chunk


def applies_to(pipeline: Any) -> bool:
    encoders = [each for name, each in vars(pipeline).items() if name.startswith("text_encoder") and each is not None]
    only_clip = bool(encoders) and all(type(each).__name__.startswith("CLIPText") for each in encoders)
    is_unet = type(getattr(pipeline, "unet", None)).__name__ in ("UNet2DConditionModel", "UNetMotionModel")
    return only_clip and is_unet and hasattr(type(pipeline), "encode_prompt")


def parse(text: str) -> list[Phrase]:
    """`(words)` multiplies their weight by 1.1, and `(words:1.3)` sets it. A lone or escaped parenthesis is text."""
    pieces, opened = SYNTAX.split(text), list[int]()
    stated: dict[int, float | None] = {}  # by the place of each opening parenthesis that is closed
    closing = set[int]()
    for index, piece in enumerate(pieces):
        if piece == "(":
            opened.append(index)
        elif piece == ")" and opened:
            found = STATED_WEIGHT.search(pieces[index - 1][-64:])
            pieces[index - 1] = pieces[index - 1].removesuffix(found[0] if found else "")
            stated[opened.pop()] = float(found[1]) if found else None
            closing.add(index)
    weights, phrases = [1.0], [("", 1.0)]
    for index, piece in enumerate(pieces):
        if index in stated:
            weights.append(weights[-1] * PARENTHESIS_WEIGHT if (weight := stated[index]) is None else weight)
        elif index in closing:
            weights.pop()
        else:
            phrases[-1] = phrases[-1][0] + (piece[-1] if SYNTAX.fullmatch(piece) else piece), weights[-1]
            continue
        phrases.append(("", weights[-1]))
    return [phrase for phrase in phrases if phrase[0]]


def chunks_of(field: str, text: str, tokenizer: Any) -> list[Chunk]:
    if tag := LORA_TAG.search(text):
        raise BadRequest(field, f"has the tag {tag[0]!r:.80}, which would be read as text; name the LoRA in lora")
    room, rows = tokenizer.model_max_length - len(tokenizer("").input_ids), [list[tuple[int, float]]()]
    for words, weight in parse(text):
        if abs(weight) > MAX_WEIGHT:
            raise BadRequest(
                field, f"has a weight of {weight:g}, and weights may be from -{MAX_WEIGHT} to {MAX_WEIGHT}"
            )
        ids = tokenizer(words, add_special_tokens=False, verbose=False).input_ids
        if room - len(rows[-1]) < len(ids) < SHORT_PHRASE:
            rows.append([])
        for token in ids:
            if len(rows[-1]) == room:
                rows.append([])
            rows[-1].append((token, weight))
    if len(rows) > MAX_CHUNKS:
        raise BadRequest(field, f"fills {len(rows)} chunks of {room} tokens, and may fill at most {MAX_CHUNKS}")
    return [Chunk.of(row, tokenizer) for row in rows]


def encode_prompt(pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Returns what the pipeline's method does: both prompts' embeddings, and then any pooled ones."""
    stock = type(pipeline).encode_prompt
    given = inspect.signature(stock).bind(pipeline, *args, **kwargs).arguments
    # By the suffix of the arguments that each reads. SDXL's refiner has only the second encoder, which reads `prompt`.
    present = [suffix for suffix in ("", "_2") if getattr(pipeline, f"tokenizer{suffix}", None)]
    tokenizers = {
        suffix: getattr(pipeline, f"tokenizer{own}") for suffix, own in zip(("", "_2"), present, strict=False)
    }
    prompts: dict[str, list[Chunk]] = {}  # by argument
    is_plain = True
    for side in ("prompt", "negative_prompt"):
        for suffix, tokenizer in tokenizers.items():
            field = side + suffix if given.get(side + suffix) else side
            if isinstance(text := given.get(field), str):
                prompts[side + suffix] = chunks_of(field, text, tokenizer)
                is_plain &= len(prompts[side + suffix]) == 1 and parse(text) in ([], [(text, 1.0)])
    if is_plain:
        return stock(**given)

    def chunk(name: str, index: int) -> Chunk:
        tokenizer = tokenizers["_2" if name.endswith("_2") else ""]
        return prompts[name][index] if index < len(prompts[name]) else Chunk.of([], tokenizer)

    count = max(map(len, prompts.values()))
    *encoded, empty = (stock(**given | {name: chunk(name, index) for name in prompts}) for index in range(count + 1))
    widths = [getattr(pipeline, f"text_encoder{suffix}").config.hidden_size for suffix in present]

    def joined(place: int, side: str) -> Tensor | None:
        names = [name for suffix in tokenizers if (name := side + suffix) in prompts]
        if len(names) < len(tokenizers) or empty[place] is None:
            return encoded[0][place]  # type: ignore[no-any-return]
        rows = []
        for index in range(max(len(prompts[name]) for name in names)):
            values, blank = encoded[index][place], empty[place]
            by_encoder = torch.tensor([chunk(name, index).weights for name in names]).T
            weights = by_encoder.repeat_interleave(torch.tensor(widths), 1).to(values)
            rows.append(torch.where(weights == 1, values, blank + weights * (values - blank)))
        return torch.cat(rows, 1)

    return *_same_length(joined(0, "prompt"), joined(1, "negative_prompt")), *encoded[0][2:]


def _same_length(*embeddings: Tensor | None) -> list[Tensor | None]:
    """CFG runs both prompts in one batch. Repeating all of a prompt's tokens does not change attention to them."""
    length = math.lcm(*(each.shape[1] for each in embeddings if each is not None))
    return [None if each is None else each.repeat(1, length // each.shape[1], 1) for each in embeddings]
