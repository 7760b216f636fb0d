"""Reads the recordings that clients send."""

import importlib
import io
import threading

import numpy as np

from stages.errors import BadRequest
from stages.requests.speech import Wave

READABLE = "wav,mp3,flac,ogg,aac,mp4,webm,aiff"  # and no playlist, which FFmpeg would follow to other files
RECORDING_S = (0.5, 60)


def preload() -> None:
    """FFmpeg is large, so only a server that speaks loads it, before its first request."""
    threading.Thread(target=importlib.import_module, args=("av",), daemon=True).start()


def decode(data: bytes, rate: int, field: str) -> tuple[Wave, str]:
    """A recording as one channel at this rate, and its media type."""
    import av

    (least, most), pieces, count = RECORDING_S, [np.empty(0, np.float32)], 0
    mixer = av.AudioResampler("fltp", rate=rate)
    try:
        with av.open(io.BytesIO(data), "r", container_options={"format_whitelist": READABLE}) as file:
            kind = file.format.name.split(",")[0]
            for frame in file.decode(audio=0):
                # Before resampling, since one frame at a very low rate can last for hours.
                if (count := count + frame.samples) > (most + 0.1) * frame.sample_rate:
                    raise BadRequest(field, f"may last at most {most} seconds")
                pieces += (part.to_ndarray().mean(0) for part in mixer.resample(frame))
            pieces += (part.to_ndarray().mean(0) for part in mixer.resample(None))
    except BadRequest:
        raise
    except (av.FFmpegError, IndexError, ValueError):
        raise BadRequest(field, f"is damaged, or not audio in one of the formats {READABLE}") from None
    wave = np.concatenate(pieces)
    if len(wave) < least * rate:
        raise BadRequest(field, f"must last at least {least} seconds, got {len(wave) / rate:.2f}")
    if not np.isfinite(wave).all():
        raise BadRequest(field, "holds samples that are not numbers")
    return wave.clip(-1, 1), "audio/" + {"mp3": "mpeg", "mov": "mp4", "matroska": "webm"}.get(kind, kind)
