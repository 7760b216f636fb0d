"""Writes samples as the files that people record."""

import io
import wave as wave_files

import av
import numpy as np

# By name: the container, the codec, the sample rate and the container's options.
KINDS = {
    "wav": ("wav", "pcm_s16le", 16_000, {}),
    "wav-8k-ulaw": ("wav", "pcm_mulaw", 8000, {}),
    "wav-96k-24bit": ("wav", "pcm_s24le", 96_000, {}),
    "wav-float": ("wav", "pcm_f32le", 44_100, {}),
    "rf64": ("wav", "pcm_s16le", 16_000, {"rf64": "always"}),
    "aiff": ("aiff", "pcm_s16be", 22_050, {}),
    "caf": ("caf", "pcm_s16le", 44_100, {}),
    "flac": ("flac", "flac", 44_100, {}),
    "mp3": ("mp3", "libmp3lame", 44_100, {}),
    "mp3-no-length": ("mp3", "libmp3lame", 44_100, {"write_xing": "0"}),
    "aac": ("adts", "aac", 44_100, {}),
    "m4a": ("ipod", "aac", 44_100, {}),
    "safari": ("mp4", "aac", 48_000, {"movflags": "frag_keyframe+empty_moov", "frag_duration": "1000000"}),
    "ogg": ("ogg", "libopus", 48_000, {}),
    "webm": ("webm", "libopus", 48_000, {}),
    "chrome": ("webm", "libopus", 48_000, {"live": "1"}),
    "wma": ("asf", "wmav2", 44_100, {}),
    "mpeg": ("mpeg", "mp2", 44_100, {}),
    "mpegts": ("mpegts", "aac", 48_000, {}),
    "avi": ("avi", "libmp3lame", 44_100, {}),
    "flv": ("flv", "aac", 44_100, {}),
    "ac3": ("ac3", "ac3", 48_000, {}),
    "w64": ("w64", "pcm_s16le", 16_000, {}),
}


def wav(channels, rate=16_000):
    """Takes (channels, samples) or one channel. The standard library writes it, and not FFmpeg."""
    channels, file = np.atleast_2d(channels), io.BytesIO()
    with wave_files.open(file, "wb") as writer:
        writer.setparams((len(channels), 2, rate, 0, "NONE", ""))
        writer.writeframes((channels.T.clip(-1, 1) * 32767).round().astype("<i2").tobytes())
    return file.getvalue()


def encode(wave, kind, *, video_s=0, starts_s=0):
    """Takes one or two channels at 16 kHz. With `video_s` it has pictures, and its sound begins at `starts_s`."""
    container, codec, rate, options = KINDS[kind] if isinstance(kind, str) else kind
    channels, file = np.atleast_2d(wave).astype(np.float32), io.BytesIO()
    layout = ("mono", "stereo")[len(channels) - 1]
    with av.open(file, "w", format=container, options=options) as output:
        pictures = output.add_stream("mpeg4", 2, width=32, height=32) if video_s else None
        sound = output.add_stream(codec, rate, layout=layout, bit_rate=96_000) if channels.size else None
        for _ in range(2 * video_s):
            output.mux(pictures.encode(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))))
        for start in range(0, channels.shape[1], 16_000):
            frame = av.AudioFrame.from_ndarray(channels[:, start : start + 16_000].copy(), "fltp", layout)
            frame.sample_rate, frame.pts = 16_000, start + starts_s * 16_000
            output.mux(sound.encode(frame))
        for stream in filter(None, (pictures, sound)):
            output.mux(stream.encode(None))
    return file.getvalue()
