"""Reading recordings: every kind of file gives the samples that went into it, or an error that names the cause."""

import asyncio
import functools
import io
import re
import struct
import tracemalloc

import av
import numpy as np
import pytest
from scipy.signal import chirp, correlate

from graph.media.recordings import FileRecording
from stages.errors import BadRequest
from tests.support.audio.files import KINDS, encode, wav

RATE, SECONDS = 16_000, 4
SWEEP = (0.4 * chirp(np.arange(SECONDS * RATE) / RATE, 200, SECONDS, 3000)).astype(np.float32)


@functools.cache
def sweep_as(kind):
    return encode(SWEEP, kind)


def read(data, keep=np.concatenate):
    async def run():
        await (recording := FileRecording(io.BytesIO(data), RATE, "file")).check()
        return recording.duration_s, keep([wave async for wave in recording.waves()])

    return asyncio.run(run())


def refusal(data):
    with pytest.raises(BadRequest) as error:
        asyncio.run(FileRecording(io.BytesIO(data), RATE, "file").check())
    return str(error.value)


def sweep_in(wave):
    """When the sweep begins, and at what gain."""
    likeness = np.abs(correlate(wave, SWEEP, method="fft"))
    return (likeness.argmax() - len(SWEEP) + 1) / RATE, likeness.max() / (SWEEP @ SWEEP)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_gives_its_samples(kind):
    duration_s, wave = read(sweep_as(kind))
    assert sweep_in(wave) == (pytest.approx(0, abs=0.06), pytest.approx(1, abs=0.15))
    assert duration_s == pytest.approx(SECONDS, abs=0.1) == len(wave) / RATE


@pytest.mark.parametrize("gains", [(1, 1), (1, -1), (0, 1), (1, -0.8), (0, 0, 1, 0, 0, 0), (0,) * 15 + (1,)], ids=str)
def test_no_layout_of_channels_weakens_the_sound(gains):
    _, wave = read(wav(np.outer(gains, SWEEP)))
    assert sweep_in(wave) == (0, pytest.approx(1, abs=0.01))


def test_two_speakers_on_their_own_channels_are_both_kept():
    silence = np.zeros_like(SWEEP)
    _, wave = read(wav([np.r_[SWEEP, silence], np.r_[silence, SWEEP]]))
    np.testing.assert_allclose(wave, np.r_[SWEEP, SWEEP], atol=1e-4)


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_a_videos_sound_keeps_the_videos_times(container):
    _, wave = read(encode(SWEEP, (container, "aac", 48_000, {}), video_s=9, starts_s=2))
    assert sweep_in(wave)[0] == pytest.approx(2, abs=0.06)


def test_files_joined_at_other_rates_are_read_whole():
    parts = [encode(SWEEP, "mp3"), encode([SWEEP, SWEEP], ("mp3", "libmp3lame", 22_050, {}))]
    _, wave = read(b"".join(parts) + b"TAG" + bytes(125))
    assert len(wave) / RATE == pytest.approx(2 * SECONDS, abs=0.25)
    assert sweep_in(wave[-len(SWEEP) - RATE :])[1] > 0.85


@pytest.mark.parametrize("stated", [0, 4096, 0x7FFFF000, 0xFFFFFFFF])
def test_a_wav_file_whose_length_was_never_written_is_read_whole(stated):
    file, size = wav(SWEEP), struct.pack("<I", stated)
    assert read(file[:4] + size + file[8:40] + size + file[44:])[0] == SECONDS


@pytest.mark.parametrize("kind", ["wav", "rf64", "aiff", "caf", "wma", "flac", "mp3", "m4a", "safari", "ogg", "webm"])
@pytest.mark.parametrize("share", [0.3, 0.85])
def test_a_truncated_file_is_refused(kind, share):
    file = sweep_as(kind)
    assert "truncated" in refusal(file[: int(share * len(file))])


@pytest.mark.parametrize("kind", [kind for kind, (_, codec, *_) in KINDS.items() if not codec.startswith("pcm")])
@pytest.mark.parametrize("fill", [bytes, np.random.default_rng(0).bytes], ids=["zeros", "noise"])
def test_a_file_with_a_hole_is_refused(kind, fill):
    file = sweep_as(kind)
    start, stop = len(file) // 2, len(file) * 3 // 4
    assert "damaged" in refusal(file[:start] + fill(stop - start) + file[stop:])


def test_a_fragment_that_is_missing_from_its_first_byte_is_noticed():
    file = sweep_as("safari")
    start = file.index(b"moof", len(file) // 3) - 4
    assert "damaged" in refusal(file[:start] + bytes(5000) + file[start + 5000 :])


@pytest.mark.parametrize("riff_size", [None, b"\xff" * 4])
@pytest.mark.parametrize("rate", [RATE, 8000])
def test_a_wav_file_with_a_stale_data_size_is_read_whole(riff_size, rate):
    file = wav(SWEEP, rate)
    stale = file[:4] + (riff_size or file[4:8]) + file[8:40] + struct.pack("<I", 32_000) + file[44:]
    np.testing.assert_array_equal(read(stale)[1], read(file)[1])


@pytest.mark.parametrize(("kind", "name", "size"), [("aiff", b"SSND", ">I"), ("caf", b"data", ">Q")])
def test_another_file_with_a_stale_size_is_refused(kind, name, size):
    before, _, after = sweep_as(kind).partition(name)
    stale = before + name + struct.pack(size, 32_000) + after[struct.calcsize(size) :]
    assert "more sound than its header states" in refusal(stale)


@pytest.mark.parametrize("kind", KINDS)
def test_joined_files_are_read_whole_or_refused(kind):
    for second in (kind, "m4a", "mp3"):
        try:
            outcome = round(read(sweep_as(kind) + sweep_as(second))[0] / SECONDS)
        except BadRequest as error:
            outcome = "refused" if re.search("joined" if second == kind else "joined|damaged", str(error)) else error
        assert outcome in (2, "refused"), second


@pytest.mark.parametrize("second", ["aac", "ac3", "mpeg"])
def test_a_bare_stream_after_a_wav_file_is_refused(second):
    assert "joined" in refusal(wav(SWEEP) + sweep_as(second))


def test_wav_files_from_a_pipe_that_were_joined_are_refused():
    files = [wav(SWEEP, rate) for rate in (RATE, 8000)]
    assert "joined" in refusal(
        b"".join(each[:4] + b"\xff" * 4 + each[8:40] + b"\xff" * 4 + each[44:] for each in files)
    )


ART = np.random.default_rng(1).bytes(60_000)
ID3 = b"ID3\3\0\0" + bytes(len(ART) >> shift & 127 for shift in (21, 14, 7, 0)) + ART
APE = ART.join(b"APETAGEX" + struct.pack("<4I8x", 2000, len(ART) + 32, 1, flags << 28) for flags in (10, 8))


@pytest.mark.parametrize("kind", ["wav", "wav-float", "aiff", "flac", "mp3", "mp3-no-length", "aac", "m4a", "wma"])
def test_tags_with_cover_art_and_padding_change_nothing(kind):
    duration_s = read(file := sweep_as(kind))[0]
    for tail in (ID3, APE + b"TAG" + bytes(125), bytes(5000)):
        assert read(file + tail)[0] == pytest.approx(duration_s, abs=0.06)


@pytest.mark.parametrize("kind", ["mp3", "mp3-no-length", "aac"])
def test_joined_files_with_cover_art_are_read_whole(kind):
    assert read((ID3 + sweep_as(kind)) * 2)[0] == pytest.approx(2 * SECONDS, abs=0.5)


@pytest.mark.parametrize("padding", [b"", b"\0"])
def test_the_chunks_after_a_wav_files_samples_are_not_sound(padding):
    body = wav(SWEEP)[8:] + b"LIST\5\0\0\0INFOa" + padding + b"iXML" + struct.pack("<I", len(ART)) + ART
    assert read(b"RIFF" + struct.pack("<I", len(body)) + body)[0] == SECONDS


def test_an_aiff_files_copyright_chunk_is_not_sound():
    body = sweep_as("aiff")[8:] + b"(c) \0\0\0\4" + b"2024" + b"ID3 " + struct.pack(">I", len(ID3)) + ID3
    assert read(b"FORM" + struct.pack(">I", len(body)) + body)[0] == pytest.approx(SECONDS)


@pytest.mark.parametrize("padding", [b"", b"\0", b"\x80", b"z"])
def test_any_padding_byte_may_follow_an_odd_number_of_samples(padding):
    body = b"WAVEfmt " + struct.pack("<IHHIIHH", 16, 1, 1, RATE, RATE, 1, 8) + b"data" + struct.pack("<I", RATE + 1)
    body += b"\x80" * (RATE + 1) + padding + b"LIST" + struct.pack("<I", len(ART)) + ART
    assert read(b"RIFF" + struct.pack("<I", len(body)) + body)[0] == pytest.approx(1, abs=0.001)


@pytest.mark.parametrize("first", [b"\xff\xfb", b"\xff\xf9", b"\x0b\x77", b"\0\0\1\xba"])
@pytest.mark.parametrize("gain", [1, 0.001])
def test_an_interrupted_wav_file_may_begin_like_a_compressed_frame(first, gain):
    file = wav(gain * SWEEP)
    interrupted = b"RIFF" + struct.pack("<I", 36) + file[8:40] + bytes(4) + first + file[44 + len(first) :]
    np.testing.assert_array_equal(read(interrupted)[1][2:], read(file)[1][2:])


def test_plain_samples_equal_those_that_ffmpeg_decodes():
    with av.open(io.BytesIO(file := wav(np.tile(SWEEP, 20)))) as container:
        expected = np.concatenate([frame.to_ndarray()[0] for frame in container.decode()]) / 32768
    np.testing.assert_array_equal(read(file)[1], expected)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: b"", "is empty"),
        (lambda: b"These are words, and no recording.\n" * 99, "not a recording"),
        (lambda: b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.wav\n#EXT-X-ENDLIST\n", "not a recording"),
        (lambda: wav(np.zeros(0)), "has no sound"),
        (lambda: encode([], ("mp4", "aac", 48_000, {}), video_s=1), "has no sound"),
        (lambda: wav(SWEEP) * 2, "joined end to end"),
        (lambda: wav(SWEEP).replace(b"\1\0\1\0", b"\x34\x12\1\0", 1), "codec that is not supported"),
        (lambda: wav(SWEEP, rate=1), "sample rate"),
        (lambda: encode(np.r_[np.zeros(70 * RATE), np.nan], ("wav", "pcm_f32le", RATE, {})), "not numbers"),
        (lambda: wav(np.zeros((4 * 3600 + 2) * 1000), rate=1000), "at most 4 hours"),
    ],
)
def test_what_is_no_usable_recording_is_refused(make, words):
    assert words in refusal(make())


def test_a_long_recording_is_read_whole_and_never_held():
    file, lengths = wav(np.tile(SWEEP, 300)), []

    async def run():
        await (recording := FileRecording(io.BytesIO(file), RATE, "file")).check()
        async for wave in recording.waves():
            expected = SWEEP.take(np.arange(len(wave)) + sum(lengths), mode="wrap")
            assert np.abs(wave - expected).max() < 1e-4
            lengths.append(len(wave))

    tracemalloc.start()
    asyncio.run(run())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(lengths) == 300 * len(SWEEP)
    assert peak < 15e6  # all its samples would take 77 MB
