"""Times a live conversation from the end of each turn to the first audio of its answer, stage by stage.

python -m benchmarks.speech.conversation --set transcription_model=openai/whisper-tiny

OpenAI's package sends Piper's speech to `config=voice_agent` on Ray Serve, at the pace of a microphone. A turn ends
when the client sends the audio that completes its pause. The overhead is the whole time less that of the stages, so it
has the socket, the voice detector, the ingress and every call between processes. The same turns then go through
transformers' Whisper and chat model and through Piper, one after the other in this process.
"""

import argparse
import re
import statistics
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

import httpx
import numpy as np
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoProcessor,
    AutoTokenizer,
    StoppingCriteriaList,
    WhisperForConditionalGeneration,
)

from graph.config.load import load_config
from stages.speech.sentences import MIN_SPLIT_CHARS
from stages.tasks.realtime.settings import DEFAULT_INSTRUCTIONS
from tests.support.agents.realtime_client import AUDIO, Caller, calling, of_type, silence, speech
from tests.support.measuring import show
from tests.support.models import piper_stages
from tests.support.servers.ray_serve import serving

QUESTIONS = (
    *("Hello, how are you today?", "What is the capital of France?", "Name a red fruit.", "Why is the sky blue?"),
    *("How many legs does a spider have?", "What do cows drink?", "Who wrote Hamlet?", "Where do penguins live?"),
    *("What is the largest ocean?", "Thank you, and goodbye."),
)
FRAME_MS, MAX_TOKENS = 20, 48
FIRST_CLAUSE, NEVER = rf"[.!?]|.{{{MIN_SPLIT_CHARS - 1}}}[,;:]", "(?!)"  # where the plain chain stops its chat model
Times = dict[str, float]  # in milliseconds


def timed_turn(caller: Caller, question: str, sent_at: list[float]) -> Times:
    """`sent_at` has the time at which each frame of the session was sent."""
    answered, size = threading.Event(), 48 * FRAME_MS

    def microphone() -> None:
        sound, due = silence(0.3) + speech(question), time.monotonic()
        while not answered.wait(max((due := due + FRAME_MS / 1000) - time.monotonic(), 0)):
            frame, sound = sound[:size].ljust(size, b"\0"), sound[size:]
            sent_at.append(time.monotonic())
            caller.append(frame)

    (thread := threading.Thread(target=microphone)).start()
    try:
        events = caller.until("response.done")
    finally:
        answered.set()
        thread.join()
    ended_at = sent_at[of_type(events, "input_audio_buffer.speech_stopped")[-1]["audio_end_ms"] // FRAME_MS]
    total, metrics = 1000 * (of_type(events, AUDIO)[0]["at"] - ended_at), events[-1]["response"]["metrics"]
    stages = metrics["first_audio_stages"]
    return {
        "total": total,
        **stages,
        "overhead": total - sum(stages.values()),
        "socket": total - metrics["first_audio_ms"],
    }


def served_turns(settings: Sequence[str]) -> list[Times]:
    sent_at: list[float] = []
    session: dict[str, Any] = {"temperature": 0, "max_output_tokens": MAX_TOKENS}
    session |= {"audio": {"input": {"turn_detection": {"interrupt_response": False}}}}
    with (
        serving(*settings) as server,
        httpx.Client(base_url=server.url) as api,
        calling(api, timeout_s=120, **session) as caller,
    ):
        return [timed_turn(caller, question, sent_at) for question in QUESTIONS]


@torch.inference_mode()
def plain_turns(recognizer: str, chat_model: str) -> list[Times]:
    """The answer's first clause is spoken whole. The history gets the rest of it, outside the measured time."""
    features, whisper = (
        AutoProcessor.from_pretrained(recognizer),
        WhisperForConditionalGeneration.from_pretrained(recognizer),
    )
    tokenizer, lm = AutoTokenizer.from_pretrained(chat_model), AutoModelForCausalLM.from_pretrained(chat_model).float()
    messages, turns = [{"role": "system", "content": DEFAULT_INSTRUCTIONS}], []

    def answer(ending: str) -> str:
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")

        def text(tokens: torch.Tensor) -> str:
            return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)

        stops = StoppingCriteriaList([lambda tokens, _: torch.tensor([bool(re.search(ending, text(tokens)))])])
        return text(lm.generate(**prompt, do_sample=False, max_new_tokens=MAX_TOKENS, stopping_criteria=stops))

    for question in QUESTIONS:
        wave, marks = np.frombuffer(speech(question, 16_000), "<i2") / 32768, [time.monotonic()]
        heard = whisper.generate(**features(wave, sampling_rate=16_000, return_tensors="pt"))
        messages.append({"role": "user", "content": features.batch_decode(heard, skip_special_tokens=True)[0].strip()})
        marks.append(time.monotonic())
        clause = answer(FIRST_CLAUSE)
        marks.append(time.monotonic())
        piper_stages.speak(piper_stages.passage(clause))
        parts = (1000 * np.diff([*marks, time.monotonic()])).tolist()
        turns.append({"total": sum(parts), **dict(zip(("whisper", "lm", "piper"), parts, strict=True))})
        messages.append({"role": "assistant", "content": answer(NEVER)})
    return turns


def report(name: str, turns: Sequence[Mapping[str, float]]) -> None:
    """The first turn is shown apart, since it has no prefix in the cache."""
    show(f"{name}, first turn, ms", **turns[0])
    for label, summary in (("median", statistics.median), ("most", max)):
        show(f"{name}, {label}, ms", **{part: summary(each.get(part, 0) for each in turns[1:]) for part in turns[0]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="arguments as for the server")
    parser.add_argument("--no-peer", action="store_true")
    args = parser.parse_args()
    settings = ["config=voice_agent", "num_gpus=0", *args.set]
    for question in QUESTIONS:
        speech(question)
    report("stagegraph", served_turns(settings))
    if not args.no_peer:
        config = load_config(dict(setting.split("=", 1) for setting in settings))
        report("transformers and Piper", plain_turns(str(config.transcription_model), str(config.model)))


if __name__ == "__main__":
    main()
