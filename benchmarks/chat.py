"""Measures the token engine on a chat model, with no HTTP.

python -m benchmarks.chat                                 # Qwen2.5-7B's sizes with random weights; needs no network
python -m benchmarks.chat --model HuggingFaceTB/SmolLM2-135M-Instruct --only latency

`throughput` is the decode rate beside transformers' `generate`, and beside the weight-read floor: the rate if a step
did nothing but read the weights once, at the best rate that a plain read reaches on this device.
`latency` is the effect of prefix caching and chunked prefill.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, GenerationConfig

from benchmarks.common import load_stages, nvidia_smi
from stages.ar.kernels.cpu_gemm import PackedLinear
from stages.checkpoint import ROOT
from stages.messages import Sampling
from stages.text_messages import ChatMessage, Penalties, TextRequest
from tests.support.measuring import show
from tests.support.models.tiny_lm import save_lm

QWEN_7B = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
QWEN_7B |= {"num_attention_heads": 28, "num_key_value_heads": 4, "max_position_embeddings": 32768}
PROMPT_TOKENS = 128
SAMPLING = Sampling(0.7, 0.8, 20)  # Qwen2.5's defaults, less its repetition penalty
PROCESSED: dict[str, dict[str, Any]] = {
    "a penalty": {"penalties": Penalties(repetition=1.05)},
    "a schema": {"json_schema": {"type": "array", "items": {"type": "integer"}, "minItems": 200}},
}
rng = np.random.default_rng(0)


def outline(folder: Path, sizes: dict[str, int]) -> Path:
    """A checkpoint with a small tokenizer and a config of these sizes, for random weights."""
    (save_lm(folder, "qwen2") / "model.safetensors").unlink()
    AutoConfig.for_model("qwen2", architectures=["Qwen2ForCausalLM"], **sizes).save_pretrained(folder)
    return folder


def random_ids(count: int) -> list[int]:
    return rng.integers(20, 250, count).tolist()


def job_of(stage: Any, prompt: Sequence[int], count: int, seed: int = 0, **fields: Any) -> Any:
    job = stage.open(TextRequest((ChatMessage("user", "a"),), seed, SAMPLING, count, ignore_eos=True, **fields))
    job.prompt, job.positions = np.array(prompt), np.arange(len(prompt) + count)[None]
    return job


def run(stage: Any, jobs: Sequence[Any], beside: Sequence[Any] = ()) -> list[tuple[float, int]]:
    """Returns the seconds so far after each step, with the fewest tokens that any job had by then."""
    began, steps = time.perf_counter(), []
    for job in jobs:
        stage.start(job)
    while running := [job for job in jobs if job.done < job.total]:
        stage.step([*beside, *running])
        steps.append((time.perf_counter() - began, min(job.done for job in jobs)))
    for job in jobs:
        stage.release(job)
    return steps


def decode_rate(stage: Any, clients: int, count: int, special: Sequence[dict[str, Any]] = ()) -> float:
    """Tokens a second over all clients, detokenised, while all are decoding. The first clients add `special` fields."""
    fields, total = [*special, *[{}] * (clients - len(special))], count + 2 * clients + 8
    jobs = [job_of(stage, random_ids(PROMPT_TOKENS), total, seed, **each) for seed, each in enumerate(fields)]
    for job in jobs:
        stage.start(job)
    while not all(job.done for job in jobs):
        stage.step(jobs)
    began, before = time.perf_counter(), sum(job.done for job in jobs)
    while all(job.done < job.total for job in jobs):
        stage.step(jobs)
    assert not any(job.failure for job in jobs)
    rate = (sum(job.done for job in jobs) - before) / (time.perf_counter() - began)
    for job in jobs:
        stage.release(job)
    return float(rate)


def transformers_rate(model: Any, clients: int, count: int) -> float:
    """The same for one static batch, from its first token to its last."""
    ids = torch.tensor([random_ids(PROMPT_TOKENS) for _ in range(clients)], device=model.device)
    times: list[float] = []
    clock = SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=lambda: None)
    for _ in range(2):  # the first run warms up
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count + 1, streamer=clock)
    return clients * count / (times[-1] - times[-1 - count])


def read_rate(runtime: Any) -> float:
    """Bytes a second, for the sum of a tensor that is far larger than any cache."""
    values, times = torch.ones(2**30 if runtime.gpu else 2**26, device=runtime.device), []
    for _ in range(6):
        runtime.synchronize()
        began = time.perf_counter()
        values.sum().item()
        times.append(time.perf_counter() - began)
    return values.nbytes / min(times)


def throughput(stage: Any, count: int) -> None:
    runtime, decoder = stage.runtime, stage.engine.model
    layers = [each for layer in decoder.body.layers for each in (layer.self_attn.qkv_proj, layer.self_attn.o_proj)]
    layers += [each for layer in decoder.body.layers for each in (layer.mlp.gate_up_proj, layer.mlp.down_proj)]
    stored = (each.blocks if isinstance(each, PackedLinear) else each.weight for each in (*layers, decoder.head))
    weights, rate = sum(each.nbytes for each in stored), read_rate(runtime)
    show("floor", weights_gb=weights / 1e9, read_gb_s=rate / 1e9, steps_per_s=rate / weights)
    for clients in (1, 32):
        ours = statistics.median(decode_rate(stage, clients, count) for _ in range(3))
        show(f"stagegraph, {clients} client(s)", tokens_per_s=ours, of_floor=ours / clients / (rate / weights))
    for (name, fields), (clients, users) in itertools.product(PROCESSED.items(), [(1, 1), (32, 1), (32, 32)]):
        ours = statistics.median(decode_rate(stage, clients, count, [fields] * users) for _ in range(3))
        show(f"stagegraph, {clients} client(s), {users} with {name}", tokens_per_s=ours)
    config = AutoConfig.from_pretrained(runtime.checkpoint.path(ROOT, weights=False))
    model = runtime.load(MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], ROOT).to(runtime.device)
    model.generation_config = GenerationConfig(do_sample=True, pad_token_id=0, **vars(SAMPLING))
    for clients in (1, 32):
        show(f"transformers, {clients} client(s)", tokens_per_s=transformers_rate(model, clients, max(2, count // 8)))


def turns(stage: Any, history: int) -> Iterator[float]:
    """Yields each turn's time to its first token. A later turn adds an answer of 12 tokens and 25 new ones."""
    prompt = random_ids(history)
    while True:
        job = job_of(stage, prompt, 12)
        yield next(seconds for seconds, done in run(stage, [job]) if done)
        prompt = [*prompt, *(token for delta in job.outputs for token in delta.tokens), *random_ids(25)]


def latency(stage: Any, history: int, long_prompt: int) -> None:
    # The two conversations alternate, so that any other load on the machine slows both.
    first, *later = itertools.islice(zip(turns(stage, 30), turns(stage, history), strict=True), 9)
    for length, first_s, times in zip((30, history), first, zip(*later, strict=True), strict=True):
        show(f"history of {length}", first_turn_s=first_s, later_turn_s=statistics.median(times), worst_s=max(times))
    ratios = [long_s / short_s for short_s, long_s in later]
    show("later turns, long over short", median=statistics.median(ratios), worst=max(ratios))

    prompt, before = random_ids(1000), stage.engine.prefilled
    run(stage, [job_of(stage, prompt, 1, seed) for seed in range(16)])
    show("n=16", prompt_tokens=len(prompt), tokens_prefilled=stage.engine.prefilled - before)

    stage.start(stream := job_of(stage, random_ids(8), 1000))
    stage.step([stream])
    before, steps = stream.done, run(stage, [job_of(stage, random_ids(long_prompt), 1)], beside=[stream])
    assert stream.done - before >= len(steps)  # so that each step is one of the stream's gaps
    stage.release(stream)
    gap_s = max(after - before for before, after in itertools.pairwise([0, *(seconds for seconds, _ in steps)]))
    show(f"a stream beside a prompt of {long_prompt}", reading_s=steps[-1][0], gap_s=gap_s, share=gap_s / steps[-1][0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a chat model's folder or id")
    parser.add_argument("--tiny", action="store_true", help="two narrow layers, to check that the benchmark runs")
    parser.add_argument("--only", choices=("throughput", "latency"))
    parser.add_argument("--tokens", type=int, default=128, help="to generate for each client")
    parser.add_argument("--history", type=int, default=2000, help="tokens of the long conversation")
    parser.add_argument("--long-prompt", type=int, default=8000)
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="arguments as for the server")
    args = parser.parse_args()
    tiny = {"hidden_size": 224, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 1024}
    with tempfile.TemporaryDirectory() as folder:
        model = args.model or outline(Path(folder), QWEN_7B | (tiny if args.tiny else {}))
        began = time.perf_counter()
        [stage] = load_stages([f"model={model}", *["load_format=dummy"] * (not args.model), *args.set], "lm")
        show("loaded", device=nvidia_smi("name") or "CPU", seconds=time.perf_counter() - began)
        stage.wake()
        if args.only != "latency":
            throughput(stage, args.tokens)
        if args.only != "throughput":
            latency(stage, args.history, args.long_prompt)


if __name__ == "__main__":
    main()
