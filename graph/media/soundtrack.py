"""Carries the sound of a source video over to its edit, as AAC tracks that stay in step with the frames."""

import contextlib
import io
import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from graph.media.video_files import open_video
from stages.errors import BadRequest

RATE = 48_000
BITS_PER_CHANNEL = 96_000
MAX_TRACKS = 8
PADDING_S = 0.1  # of audio before the first frame, which is taken for an encoder's padding
OVERHANG_S = 1  # by which the sound may pass the limit on the video's length


@dataclass(frozen=True)
class Soundtrack:
    data: bytes  # an MP4 file with only audio
    lead_s: float  # how long it plays before the first frame


def read_soundtrack(data: bytes, seconds: float, tempo: float = 1.0) -> Soundtrack | None:
    """None if the video has no sound. `tempo` is how much faster than its source the edit plays."""
    import av

    with open_video(data) as (file, video):
        if not file.streams.audio:
            return None
        # A phone may add a spatial mix in a codec of its own, beside the usual track.
        streams = [stream for stream in file.streams.audio if stream.codec_context is not None]
        if not 0 < len(streams) <= MAX_TRACKS:
            wanted = f"at most {MAX_TRACKS} sound tracks, in a known codec"
            raise BadRequest("video", f"may have {wanted}; set keep_sound to false to edit it without them")
        lead_s = _start_s(video) - min(map(_start_s, streams))
        lead_s = lead_s if lead_s > PADDING_S else 0.0
        with av.open(buffer := io.BytesIO(), "w", "mp4") as output:
            tracks = {each.index: _Track(output, each, _start_s(video) - lead_s, seconds, tempo) for each in streams}
            for packet in file.demux(streams):
                for frame in packet.decode():
                    tracks[packet.stream.index].add(frame)
            for track in tracks.values():
                track.finish()
    return Soundtrack(buffer.getvalue(), lead_s / tempo) if any(track.graph for track in tracks.values()) else None


def add_soundtrack(video: bytes, soundtrack: Soundtrack) -> bytes:
    """An MP4 file with both. Neither is encoded again."""
    import av

    # To move the index ahead of the frames, FFmpeg opens the file again by its name.
    with tempfile.NamedTemporaryFile(prefix="stagegraph-", suffix=".mp4") as scratch:
        with (
            av.open(io.BytesIO(video), "r") as silent,
            av.open(io.BytesIO(soundtrack.data), "r") as sound,
            av.open(scratch.name, "w", container_options={"movflags": "+faststart"}) as output,
        ):
            packets: list[Any] = []
            for file, delay_s in ((silent, soundtrack.lead_s), (sound, 0.0)):
                copies = [output.add_stream_from_template(stream) for stream in file.streams]
                for packet in file.demux():
                    if packet.pts is not None and packet.dts is not None:
                        delay = round(delay_s / packet.stream.time_base) if packet.stream.time_base else 0
                        packet.pts, packet.dts = packet.pts + delay, packet.dts + delay
                        packet.stream = copies[packet.stream.index]
                        packets.append(packet)
            output.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
        return Path(scratch.name).read_bytes()


def _start_s(stream: Any) -> float:
    return float((stream.start_time or 0) * stream.time_base)


class _Track:
    """Encodes one of the source's tracks as mono or stereo, with `origin_s` of the source at time 0."""

    def __init__(self, output: Any, source: Any, origin_s: float, seconds: float, tempo: float) -> None:
        self.output, self.origin_s, self.seconds, self.tempo = output, origin_s, seconds, tempo
        self.layout = "mono" if source.channels == 1 else "stereo"
        self.stream = output.add_stream("aac", RATE, layout=self.layout)
        self.stream.bit_rate = BITS_PER_CHANNEL * self.stream.channels
        self.graph: Any = None
        self._read_s, self._written = 0.0, 0

    def add(self, frame: Any) -> None:
        start_s = self._read_s if frame.time is None else frame.time - self.origin_s
        length_s = frame.samples / frame.sample_rate
        self._read_s += length_s
        if max(self._read_s, abs(start_s) + length_s) > self.seconds + OVERHANG_S:
            raise BadRequest("video", f"may last at most {self.seconds:g} seconds, and its sound is longer")
        frame.time_base = Fraction(1, frame.sample_rate)
        frame.pts = round(start_s * frame.sample_rate)
        self.graph = self.graph or self._filters(frame)
        self._encode(frame)

    def finish(self) -> None:
        if self.graph:
            self._encode(None)
            self.output.mux(self.stream.encode(None))

    def _filters(self, first: Any) -> Any:
        import av

        graph = av.filter.Graph()
        given = {"sample_rate": first.sample_rate, "format": first.format.name, "layout": first.layout.name}
        nodes = [graph.add_abuffer(**given, time_base=first.time_base)]
        nodes.append(
            graph.add("aresample", f"{RATE}:async=1:first_pts=0")
        )  # fills gaps, and a late start, with silence
        if abs(self.tempo - 1) > 0.001:
            passes = math.ceil(abs(math.log2(self.tempo)))  # one filter does well only from half to double
            nodes += [graph.add("atempo", f"{self.tempo ** (1 / passes):.6f}") for _ in range(passes)]
        nodes.append(graph.add("aformat", f"sample_fmts=fltp:channel_layouts={self.layout}"))
        graph.link_nodes(*nodes, graph.add("abuffersink")).configure()
        return graph

    def _encode(self, frame: Any) -> None:
        self.graph.push(frame)
        for filtered in self._filtered():
            filtered.time_base, filtered.pts = Fraction(1, RATE), self._written
            self._written += filtered.samples
            self.output.mux(self.stream.encode(filtered))

    def _filtered(self) -> Iterator[Any]:
        with contextlib.suppress(BlockingIOError, EOFError):
            while True:
                yield self.graph.pull()
