"""Video files: those that the server writes, and those that phones and browsers save."""

import io
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from graph.media import video_files
from graph.media.video_files import read_clip
from stages.errors import BadRequest
from stages.requests.video import ClipLimits
from stages.sizes import Size
from stages.video.mp4 import Mp4Writer
from tests.support.api_client import encode_image
from tests.support.videos import BLUE, GREEN, RED, decode_video, encode_video, frame_numbers, numbered_frames

WHOLE = ClipLimits(5, lambda count, rate: range(count), lambda size: size)
SAVED = {
    "mp4 with sound": {"sound": "aac"},
    "mov in 10-bit hevc": {"kind": "mov", "codec": "libx265", "pixels": "yuv420p10le", "sound": "aac"},
    "ntsc rate": {"rate": Fraction(30000, 1001)},
    "webm": {"kind": "webm", "codec": "libvpx-vp9", "rate": 29, "sound": "libopus"},
    "recorded webm": {"kind": "webm", "codec": "libvpx", "live": True, "rate": 30},
    "avi with b-frames": {"kind": "avi"},
    "camcorder": {"kind": "mpegts", "rate": 25},
    "full range": {"kind": "mov", "codec": "mjpeg", "pixels": "yuvj420p"},
}


def refusal(data, limits=WHOLE):
    with pytest.raises(BadRequest) as raised:
        read_clip(data, limits)
    return raised.value.cause


def playable(frames, fps=12):
    writer = Mp4Writer(Size(frames.shape[2], frames.shape[1]), fps)
    writer.add(frames[:2])
    writer.add(frames[2:])
    return writer.finish()


def test_a_written_file_is_what_browsers_play():
    data = playable(numbered_frames(9, 70, 38), 29.97)
    assert 0 < data.find(b"moov") < data.find(b"mdat")
    assert b"colrnclx" + struct.pack(">HHHB", 1, 13, 1, 0) in data  # BT.709, the sRGB curve, limited range
    with av.open(io.BytesIO(data)) as file:
        frame = next(file.decode(video=0))
        assert (file.streams.video[0].codec.canonical_name, frame.format.name) == ("h264", "yuv420p")
        luma = frame.to_ndarray()[[8, 8, 30], [16, 54, 16]]
    assert np.abs(luma - (16 + 219 / 255 * np.array([RED, GREEN, BLUE]) @ [0.2126, 0.7152, 0.0722])).max() < 2
    frames, rate = decode_video(data)
    assert (frames.shape[1:3], frame_numbers(frames), float(rate)) == ((38, 70), list(range(9)), 29.97)


@pytest.mark.parametrize("how", SAVED.values(), ids=SAVED)
def test_a_constant_rate_gives_the_true_count_and_rate(how):
    told = []

    def pick(count, rate):
        told.append((count, rate))
        return [0, 1, 1, 7, 19, 4]

    size, clip = read_clip(encode_video(numbered_frames(20), **how), ClipLimits(5, pick, lambda size: Size(32, 24)))
    assert told == [(20, float(how.get("rate", 12)))]
    assert (size, clip.frames.shape, frame_numbers(clip.frames)) == ((64, 48), (6, 24, 32, 3), [0, 1, 1, 7, 19, 4])
    assert 6 / clip.fps == pytest.approx(20 / told[0][1])


def test_a_lossless_file_is_read_exactly():
    frames = np.random.default_rng(0).integers(0, 256, (7, 31, 45, 3), np.uint8)
    assert np.array_equal(read_clip(encode_video(frames, "matroska", "ffv1", "bgr0"), WHOLE)[1].frames, frames)


@pytest.mark.parametrize(("kind", "codec"), [("mp4", "libx264"), ("webm", "libvpx")])
def test_a_variable_rate_is_sampled_by_time(kind, codec):
    times = [0, 20, 40, 60, 80, 300, 650, 660, 800]
    _, clip = read_clip(encode_video(numbered_frames(9), kind, codec, times=times), WHOLE)
    assert (frame_numbers(clip.frames), clip.fps) == ([0, 4, 4, 5, 5, 5, 5, 7, 8], pytest.approx(10))


def test_frames_that_trimming_hides_are_left_out():
    data = encode_video(numbered_frames(20), times=range(-500, 1500, 100))
    assert frame_numbers(read_clip(data, WHOLE)[1].frames) == list(range(5, 20))


@pytest.mark.parametrize(
    ("matrix", "stored"),
    [
        ((0, 1, -1, 0), lambda frames: np.rot90(frames, 1, (1, 2))),  # a phone held upright: turn it clockwise
        ((-1, 0, 0, -1), lambda frames: np.rot90(frames, 2, (1, 2))),
        ((0, -1, 1, 0), lambda frames: np.rot90(frames, -1, (1, 2))),
        ((-1, 0, 0, 1), lambda frames: frames[:, :, ::-1]),
        ((0, 1, 1, 0), lambda frames: frames.swapaxes(1, 2)),
    ],
)
def test_a_turned_or_mirrored_video_is_set_upright(matrix, stored):
    data = bytearray(encode_video(stored(numbered_frames(3, 48, 80)), "mov"))
    at, (a, b, c, d) = data.find(b"tkhd") + 44, (value << 16 for value in matrix)
    data[at : at + 20] = struct.pack(">5i", a, b, 0, c, d)
    size, clip = read_clip(bytes(data), WHOLE)
    assert (size, clip.frames.shape, frame_numbers(clip.frames)) == ((48, 80), (3, 80, 48, 3), [0, 1, 2])


def test_odd_sides_wide_pixels_and_single_frames():
    size, clip = read_clip(encode_video(numbered_frames(3, 65, 47), "webm", "libvpx-vp9"), WHOLE)
    assert (size, frame_numbers(clip.frames)) == ((65, 47), [0, 1, 2])
    size, clip = read_clip(encode_video(numbered_frames(1), options={"aspect": "3/2"}), WHOLE)
    assert (size, clip.frames.shape, clip.fps) == ((96, 48), (1, 48, 96, 3), 12)


def test_hdr_is_brought_into_srgb():
    white = np.full((6, 48, 64, 3), 148, np.uint8)  # paper white in PQ, which would pass for a dull grey
    tags = {"color_trc": "smpte2084", "color_primaries": "bt2020", "colorspace": "bt2020nc"}
    _, clip = read_clip(encode_video(white, "mov", "libx265", "yuv420p10le", options=tags), WHOLE)
    assert clip.frames.min() > 170


def test_a_broken_file_is_refused():
    noise = np.random.default_rng(0).integers(0, 256, (24, 48, 64, 3), np.uint8)
    indexed, webm = playable(noise), encode_video(noise, "webm", "libvpx")
    middle = len(indexed) // 2
    scrambled = indexed[:middle] + b"\xff" * 9000 + indexed[middle + 9000 :]
    for data in (b"", b"words", encode_video(noise)[:9000], indexed[:middle], indexed[:-9], scrambled):
        assert "damaged" in refusal(data)
    assert "of its 2.0 seconds" in refusal(webm[: len(webm) // 2])
    assert "no video track" in refusal(encode_video(noise[:0], "mp4", sound="aac"))


def test_limits_are_stated(monkeypatch):
    assert len(read_clip(encode_video(numbered_frames(60)), WHOLE)[1].frames) == 60
    for how in ({}, SAVED["recorded webm"] | {"rate": 12}):
        assert refusal(encode_video(numbered_frames(66), **how)) == "may last at most 5 seconds, got 5.50"
    huge = encode_video(np.zeros((1, 4098, 4096, 3), np.uint8), options={"preset": "ultrafast"})
    assert refusal(huge) == "a frame may have at most 16777216 pixels, got 4096x4098"
    monkeypatch.setattr(video_files, "DECODING_S", 0)
    assert "at most 0 seconds to decode" in refusal(encode_video(numbered_frames(3)))
    monkeypatch.setattr(video_files, "MAX_FRAMES", 2)
    assert "have 2 frames" in refusal(encode_video(numbered_frames(3)))


def test_a_frame_that_grows_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(video_files, "MAX_PIXELS", 128 * 100)
    for width in (144, 640):  # seen by the reader, and by the decoder
        with av.open(grown := io.BytesIO(), "w", "matroska") as file:
            stream = file.add_stream("mjpeg", 12, width=64, height=96, pix_fmt="yuvj420p")
            for index, side in enumerate((64, 64, width)):
                packet = av.Packet(encode_image(Image.new("RGB", (side, 96)), "JPEG"))
                packet.stream, packet.pts, packet.time_base = stream, index, Fraction(1, 12)
                file.mux(packet)
        assert "12800 pixels" in refusal(grown.getvalue())


def test_an_upload_cannot_name_other_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.ts").write_bytes(encode_video(numbered_frames(3), "mpegts"))
    concat = b"ffconcat version 1.0\nfile private.ts\n"
    assert len(decode_video(concat)[0]) == 3  # left to itself, FFmpeg opens it
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{tmp_path}/private.ts\n#EXT-X-ENDLIST\n"
    for data in (concat, playlist.encode()):
        assert "one of the formats" in refusal(data)
