"""A source reaches the model whole and visible, and a video has the length asked for and its source's sound."""

import io
from fractions import Fraction
from unittest import mock

import av
import numpy as np
import pytest
from PIL import Image, ImageDraw

from stages.models.lance import sizes
from stages.models.lance.vae import VaeStage
from stages.models.lance.vision import LanceVisionEncoder
from stages.sizes import Size
from stages.video.mp4 import Mp4Writer
from tests.support.api_client import CHAT, EDITS, data_url, encode_image, images_of, wait_until
from tests.support.models.mot_stages import LANCE
from tests.support.servers.in_process import serve_in_process
from tests.support.speech_client import refused_param
from tests.support.videos import (
    FLOW_REQUESTS,
    VIDEOS,
    decode_video,
    encode_video,
    frame_numbers,
    numbered_frames,
    serve_stand_in,
    video_url,
)

SYNC = f"{VIDEOS}/sync"
QUICK = {"prompt": "a boat", "num_inference_steps": 1, "seed": 1, "resolution": "video_192p"}


@pytest.fixture(scope="module")
def lance():
    with serve_in_process(model=str(LANCE)) as client:
        yield client


@pytest.fixture(scope="module")
def stand_in():
    with serve_stand_in() as client:
        yield client


@pytest.fixture
def seen():
    """What Lance's vision tower and VAE were last given."""
    with (
        mock.patch.object(LanceVisionEncoder, "encode", autospec=True, side_effect=LanceVisionEncoder.encode) as tower,
        mock.patch.object(VaeStage, "_encode", autospec=True, side_effect=VaeStage._encode) as vae,
    ):
        yield lambda part: {"tower": tower, "vae": vae}[part].call_args.args[1]


def ramp(width, height):
    """Red says how far across a pixel is, and green how far down, from 0 to 255. Blue is full."""
    across, down = np.meshgrid(np.linspace(0, 255, width), np.linspace(0, 255, height))
    return np.stack([across, down, np.full_like(down, 255)], -1).round().astype(np.uint8)


def shown(frame):
    """The share of a ramp's width and height that is in the frame, and the aspect at which it is shown."""
    lit = frame[..., 2] > 128
    return [np.ptp(frame[lit, channel]) / 255 for channel in (0, 1)], lit.any(0).sum() / lit.any(1).sum()


def assert_whole(frame, aspect):
    shares, found = shown(frame)
    assert min(shares) > 0.97
    assert found == pytest.approx(aspect, rel=0.05)


def exactly(frames, **more):
    return encode_video(frames, "matroska", "ffv1", "bgr0", **more)


@pytest.mark.parametrize(("asked", "count"), [({"seconds": 4}, 48), *(({"num_frames": n}, n) for n in (1, 2, 4, 6))])
def test_a_video_has_the_length_asked_for(lance, asked, count):
    job = lance.post(VIDEOS, json=QUICK | {"size": "32x32"} | asked).json()
    job = wait_until(lambda: (now := lance.get(f"{VIDEOS}/{job['id']}").json())["completed_at"] and now, 60)
    frames, rate = decode_video(lance.get(f"{VIDEOS}/{job['id']}/content").content)
    assert (len(frames), rate, job["num_frames"], job["duration_s"]) == (count, 12, count, round(count / 12, 3))


def test_a_video_is_the_start_of_the_next_that_fits(lance):
    def frames(count, **more):
        with mock.patch.object(Mp4Writer, "add", autospec=True, side_effect=Mp4Writer.add) as add:
            assert lance.post(SYNC, json=QUICK | {"size": "32x32", "num_frames": count} | more).status_code == 200
        return np.concatenate([call.args[1] for call in add.call_args_list])

    assert np.array_equal(frames(6), frames(9)[:6])
    first = {"image": data_url(Image.fromarray(ramp(32, 32)))}
    for count in (1, 4):
        assert np.array_equal(frames(count, **first), frames(5, **first)[:count])


@pytest.mark.parametrize("source", [(400, 100), (90, 300), (150, 100)])
def test_an_edit_has_its_whole_source_in_its_shape(lance, seen, source):
    aspect = source[0] / source[1]
    (picture,) = images_of(lance.post(EDITS, json=QUICK | {"image": data_url(Image.fromarray(ramp(*source)))}))
    assert picture.width / picture.height == pytest.approx(aspect, rel=0.02)
    for part in ("tower", "vae"):
        assert_whole(seen(part)[0], aspect)
        assert seen(part)[..., 2].min() > 250  # with no bars


def test_a_size_of_another_shape_crops_only_when_asked_to(lance, seen):
    body = QUICK | {"image": data_url(Image.fromarray(ramp(400, 100))), "size": "120x120"}
    for route, more in ((EDITS, {}), (SYNC, {"num_frames": 2})):
        assert lance.post(route, json=body | more).status_code == 200
        assert_whole(seen("vae")[0, 4:-4, 4:-4], 4)  # the part of the 128x128 canvas that the client gets
        assert lance.post(route, json=body | more | {"resize_mode": "crop"}).status_code == 200
        assert shown(seen("vae")[0]) == (pytest.approx([0.25, 1], abs=0.02), 1)


def test_a_question_sees_all_of_a_picture_and_of_a_short_video(lance, seen):
    def ask(part):
        body = {"messages": [{"role": "user", "content": [part]}], "max_tokens": 1, "resolution": "video_192p"}
        assert lance.post(CHAT, json=body).status_code == 200
        return seen("tower")

    assert_whole(ask({"image_url": data_url(Image.fromarray(ramp(400, 100)))})[0], 4)
    assert_whole(ask({"video_url": video_url(exactly(np.stack([ramp(100, 300)] * 2)))})[0], 1 / 3)
    assert frame_numbers(ask({"video_url": video_url(exactly(numbered_frames(4)))})) == [0, 1, 2, 3]


def test_an_edit_of_a_video_has_all_its_frames_its_shape_and_its_sound(lance, seen):
    source = with_beep(numbered_frames(4, 128, 32), beep_s=0.1, length_s=1 / 3)
    reply = lance.post(SYNC, json=QUICK | {"video": video_url(source)})
    frames, rate = decode_video(reply.content)
    assert (frames.shape, rate, frame_numbers(seen("vae"))) == ((4, 128, 512, 3), 12, [0, 1, 2, 3])
    assert beep_of(reply.content) == pytest.approx((0.1, 1 / 3, 1000), abs=0.03, rel=0.03)


def test_sizes_keep_any_shape_within_the_models_limits():
    for width, height in np.random.default_rng(0).integers(1, 4000, (3000, 2)).tolist():
        source = Size(width, height)
        for side in (224, 476, 616, 672):
            tower = sizes.tower_size(source, side)
            assert sizes.tower_size(tower, side) == tower  # so frames that were scaled as they were read stay so
            assert tower.width * tower.height <= 2 * side**2
        result = sizes.PICTURES.frame(sizes.PICTURES.like(source)).size
        if max(source) < 16 * min(source):
            assert result.width / result.height == pytest.approx(width / height, rel=0.021)
    assert (sizes.VIDEOS.like(Size(1920, 1080)), sizes.PICTURES.like(Size(4032, 3024))) == ((848, 480), (896, 672))


def with_beep(frames, kind="mp4", codecs=("libx264", "aac"), layout="mono", rate=48_000, **times):
    """A video at 12 fps, whose sound is 1 kHz from `beep_s` after the first frame to `length_s`."""
    times = {"beep_s": 0.5, "length_s": 1.5, "sound_starts_s": 0, "video_starts_s": 0} | times
    with av.open(buffer := io.BytesIO(), "w", kind) as file:
        video = file.add_stream(codecs[0], 12, width=frames.shape[2], height=frames.shape[1], pix_fmt="yuv420p")
        sound = file.add_stream(codecs[1], rate, layout=layout)
        first, last = round(times["sound_starts_s"] * rate), round((times["video_starts_s"] + times["length_s"]) * rate)
        clock = np.arange(first, last) / rate - times["video_starts_s"]
        wave = 0.5 * np.sin(2000 * np.pi * clock) * (clock >= times["beep_s"])
        block = av.AudioFrame.from_ndarray(np.tile(wave, (sound.channels, 1)).astype(np.float32), "fltp", layout)
        block.sample_rate, block.time_base, block.pts = rate, Fraction(1, rate), first
        packets = sound.encode(block) + sound.encode(None)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = index + round(12 * times["video_starts_s"])
            packets += video.encode(frame)
        file.mux(sorted(packets + video.encode(None), key=lambda packet: packet.dts * packet.time_base))
    return buffer.getvalue()


def beep_of(data):
    """When the beep starts and ends, from the first frame, and its pitch."""
    with av.open(io.BytesIO(data)) as file:
        first_s = next(file.decode(video=0)).time
    with av.open(io.BytesIO(data)) as file:
        blocks = list(file.decode(audio=0))
        assert file.streams.audio[0].codec.canonical_name == "aac"
    wave, rate = np.concatenate([block.to_ndarray()[0] for block in blocks]), blocks[0].sample_rate
    start, end = np.flatnonzero(np.abs(wave) > 0.2)[[0, -1]] / rate + blocks[0].time - first_s
    return start, end, np.abs(np.fft.rfft(wave)).argmax() * rate / len(wave)


SOUNDS = {
    "mp4": {},
    "webm in stereo": {"kind": "webm", "codecs": ("libvpx", "libopus"), "layout": "stereo"},
    "mov with pcm": {"kind": "mov", "codecs": ("libx264", "pcm_s16le"), "layout": "stereo", "rate": 44_100},
    "avi with pcm": {"kind": "avi", "codecs": ("mpeg4", "pcm_s16le"), "layout": "stereo", "rate": 8000},
    "camcorder in 5.1": {"kind": "mpegts", "codecs": ("libx264", "ac3"), "layout": "5.1(side)"},
    "sound starts late": {"kind": "matroska", "sound_starts_s": 0.4},
    "sound starts early": {"kind": "matroska", "video_starts_s": 1, "beep_s": -0.5},
    "sound outlasts the frames": {"length_s": 3},
}


@pytest.mark.parametrize("how", SOUNDS.values(), ids=SOUNDS)
def test_an_edit_keeps_its_sound_in_step(stand_in, how):
    data = stand_in.post(SYNC, data={"prompt": "a"}, files={"video": with_beep(numbered_frames(18), **how)}).content
    expected = how.get("beep_s", 0.5), how.get("length_s", 1.5), 1000
    assert beep_of(data) == pytest.approx(expected, abs=0.03, rel=0.005)
    assert (frame_numbers(decode_video(data)[0]), 0 < data.find(b"moov") < data.find(b"mdat")) == (list(range(9)), True)


def test_sound_follows_the_rate_and_a_job_and_is_dropped_only_on_request(stand_in):
    body = {"prompt": "a", "video": video_url(with_beep(numbered_frames(18)))}
    for fps, tempo in ((18, 3), (3, 0.5)):
        found = beep_of(stand_in.post(SYNC, json=body | {"fps": fps}).content)
        assert found == pytest.approx((0.5 / tempo, 1.5 / tempo, 1000), abs=0.06, rel=0.01)
    for keep in (None, False):
        url = f"{VIDEOS}/{stand_in.post(VIDEOS, json=body | {'keep_sound': keep}).json()['id']}/content"
        data = wait_until(lambda url=url: (reply := stand_in.get(url)).status_code == 200 and reply.content, 30)
        assert len(av.open(io.BytesIO(data)).streams.audio) == (keep is None)
    reply = stand_in.post(
        SYNC, data={"prompt": "a"}, files={"input_reference": with_beep(numbered_frames(2), length_s=7)}
    )
    assert (refused_param(reply), "its sound is longer" in reply.text) == ("input_reference", True)


def logo(*colours, outline=None):
    """A bar in each colour, on transparency that hides white pixels."""
    image = Image.new("RGBA", (64, 48), (255, 255, 255, 0))
    for index, colour in enumerate(colours):
        ImageDraw.Draw(image).rectangle((8, 4 + 14 * index, 56, 14 + 14 * index), colour, outline)
    return image


@pytest.mark.parametrize(
    ("image", "background"),
    [
        (logo("white"), 24),
        (logo("red", "#f4f4f0"), 24),
        (logo((255, 255, 255, 160)), 24),
        (logo("white").convert("LA"), 24),
        (logo("white", "black"), 128),
        (logo("black"), 255),
        (logo("white", outline="black"), 255),
        (logo("yellow"), 255),
        (logo(), 255),
    ],
)
def test_the_background_does_not_hide_a_transparent_picture(stand_in, image, background):
    assert stand_in.post(EDITS, data={"prompt": "a"}, files={"image": encode_image(image)}).status_code == 200
    expected = Image.alpha_composite(Image.new("RGBA", image.size, (background,) * 3), image.convert("RGBA"))
    assert np.abs(FLOW_REQUESTS[-1].sources[0].astype(int) - np.asarray(expected)[..., :3]).max() <= 1


def animation(kind, colour="white"):
    frames = [logo(*[colour] * count) for count in (1, 2, 3)]
    return encode_image(frames[0], kind, save_all=True, append_images=frames[1:], duration=100)


@pytest.mark.parametrize(("colour", "bar", "background"), [("white", 255, 24), ("black", 0, 255)])
def test_an_animated_gif_is_a_video_on_a_background_that_shows_it(stand_in, colour, bar, background):
    reply = stand_in.post(SYNC, data={"prompt": "a"}, files={"input_reference": animation("GIF", colour)})
    assert reply.status_code == 200, reply.text
    assert FLOW_REQUESTS[-1].source.frames[:, [8, 36], 32, 0].tolist() == [[bar, background], [bar, bar]]


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF"])
def test_a_picture_with_several_frames_is_not_cut_to_its_first(stand_in, kind):
    reply = stand_in.post(EDITS, data={"prompt": "a"}, files={"image": animation(kind)})
    assert (refused_param(reply), "several frames" in reply.text) == ("image", True)


def test_a_photo_with_a_second_view_and_grey_in_floats_are_read(stand_in):
    grey = Image.new("RGB", (64, 48), (128,) * 3)
    for file in (
        encode_image(grey, "MPO", save_all=True, append_images=[grey]),
        encode_image(Image.new("F", (64, 48), 0.5), "TIFF"),
    ):
        assert stand_in.post(EDITS, data={"prompt": "a"}, files={"image": file}).status_code == 200
        assert np.array_equal(*FLOW_REQUESTS[-1].sources, grey)
