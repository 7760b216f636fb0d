"""Times first audio over HTTP, and checks that playback from that moment never runs dry."""

import argparse
import asyncio
import contextlib
import random
import time
from dataclasses import dataclass
from typing import Any

import aiohttp
import numpy as np

from benchmarks.common import nvidia_smi, show
from benchmarks.server import serving

BYTES_A_SECOND = 2 * 24_000
SENTENCES = (
    "The ferry leaves at 7:45, so please be on the quay ten minutes before.",
    "Yes.",
    "In 1863 the first underground railway opened in London, and it carried 38,000 passengers on its first day.",
    "Would you like the window open?",
    "A loaf costs $3.50 here, which is about 12% more than it did last spring.",
    "Although the forecast had promised rain for the whole of the weekend, the clouds drifted off before noon, and we "
    "walked along the cliffs until the light began to fail and the gulls went quiet.",
)


@dataclass(frozen=True)
class Heard:
    first_s: float
    dry_s: float  # how long a player that starts at the first byte would be left with nothing
    audio_s: float
    took_s: float


async def listen(session: aiohttp.ClientSession, url: str, fields: dict[str, Any]) -> Heard:
    began, first, dry, audio = time.perf_counter(), None, 0.0, 0.0
    async with session.post(url, json={"stream_format": "audio", "response_format": "pcm", **fields}) as reply:
        if reply.status != 200:
            raise RuntimeError(await reply.text())
        async for piece in reply.content.iter_any():
            now = time.perf_counter() - began
            first = now if first is None else first
            dry, audio = max(dry, now - first - audio), audio + len(piece) / BYTES_A_SECOND
    return Heard(first or 0.0, dry, audio, time.perf_counter() - began)


def report(name: str, heard: list[Heard]) -> None:
    firsts = [1000 * each.first_s for each in heard]
    show(
        name,
        requests=len(heard),
        **{f"first_audio_ms_p{rank}": float(np.percentile(firsts, rank)) for rank in (50, 95, 100)},
        ran_dry=sum(each.dry_s > 0 for each in heard),
        longest_dry_ms=1000 * max(each.dry_s for each in heard),
        real_time_factor=sum(each.took_s for each in heard) / sum(each.audio_s for each in heard),
    )


async def measure(base: str, args: argparse.Namespace) -> None:
    url, rng = f"{base}/v1/audio/speech", random.Random(0)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

        async def say(text: str, after_s: float = 0) -> Heard:
            await asyncio.sleep(after_s)
            limit = {"max_new_tokens": args.frames} if args.frames else {}
            return await listen(session, url, {"input": text, "seed": rng.getrandbits(31), **limit})

        report("first after start", [await say(SENTENCES[0])])
        report("one sentence", [await say(text) for text in SENTENCES * 5])
        texts = (" ".join((SENTENCES * 20)[start:])[:4000] for start in range(args.long))
        if args.long:
            report("4,000 characters", [await say(text) for text in texts])
        for rate in args.rates:  # arrivals at random times, whatever the server's pace
            starts = np.cumsum([rng.expovariate(rate) for _ in range(round(rate * args.seconds))])
            report(f"{rate:g} a second", await asyncio.gather(*(say(rng.choice(SENTENCES), at) for at in starts)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="arguments as for the server")
    parser.add_argument("--url", help="time this server, ours or another, and start none")
    parser.add_argument("--long", type=int, default=6, help="how many long texts")
    parser.add_argument("--rates", type=float, nargs="*", default=[], help="requests a second")
    parser.add_argument("--seconds", type=float, default=30, help="at each rate")
    parser.add_argument("--frames", type=int, help="where to cut a passage, since random weights do not stop")
    args = parser.parse_args()
    show("machine", card=nvidia_smi("name") or "none")
    with contextlib.ExitStack() as stack:
        asyncio.run(measure(args.url or stack.enter_context(serving(*args.set)).url, args))


if __name__ == "__main__":
    main()
