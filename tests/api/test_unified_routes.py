"""The chat and video routes before the tiny Lance and BAGEL, against what their authors' code computes."""

from unittest import mock

import numpy as np
import openai
import pytest
from PIL import Image

from stages.video.mp4 import Mp4Writer
from tests.support.api_client import CHAT, data_url, decode_image, encode_image, pixel_distance, sse_events
from tests.support.models.mot_stages import AS_LANCES_AUTHORS, BAGEL, LANCE, case
from tests.support.servers.in_process import serve_in_process
from tests.support.speech_client import refused_param
from tests.support.videos import VIDEOS, decode_video, encode_video, numbered_frames, video_url

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
QUICK = {"prompt": "a boat", "num_inference_steps": 1, "resolution": "video_192p"}


@pytest.fixture(scope="module")
def lance():
    with serve_in_process(model=str(LANCE)) as client:
        yield client


def ask(http, media, words, **fields):
    return http.post(CHAT, json={"messages": [{"role": "user", "content": [*media, {"text": words}]}], **fields})


def exactly(frames):
    return encode_video(frames, "matroska", "ffv1", "bgr0")


def test_a_video_job_has_the_authors_frames(lance):
    golden, videos = case("lance", "t2v"), openai.OpenAI(base_url=f"{lance.base_url}/v1", api_key="unused").videos
    fields = {"seed": golden.seed, "num_frames": 9, "num_inference_steps": 8, "extra_params": golden.settings}
    with mock.patch.object(Mp4Writer, "add", autospec=True, side_effect=Mp4Writer.add) as add:
        job = videos.create_and_poll(prompt=golden.prompt, size="48x32", extra_body=fields, poll_interval_ms=20)
    assert (job.status, job.num_frames, job.fps) == ("completed", 9, 12)
    encoded = np.concatenate([call.args[1] for call in add.call_args_list])
    assert np.abs(encoded.astype(int) - golden.output_frames).max() <= 1
    luma_error = (decode_video(videos.download_content(job.id).content)[0] - encoded.astype(int)) @ [
        0.2126,
        0.7152,
        0.0722,
    ]
    assert np.abs(luma_error).mean() < 5


def test_lance_says_the_authors_words_of_a_video_and_a_picture(lance):
    golden = case("lance", "x2t_video")
    video = {"video_url": {"url": video_url(exactly(golden.input_video))}}
    chunks = sse_events(ask(lance, [video], golden.prompt, extra_params=golden.settings, stream=True).text)
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == golden.output_text
    golden = case("lance", "x2t_image")
    picture = {"image_url": {"url": data_url(Image.fromarray(golden.input_image))}}
    reply = ask(lance, [picture], golden.prompt, extra_params=golden.settings)
    assert reply.json()["choices"][0]["message"]["content"] == golden.output_text


def test_a_source_gives_the_authors_shape(lance):
    edit, animation = case("lance", "video_edit"), case("lance", "i2v")
    turned = encode_video(
        np.rot90(edit.input_video, 1, (1, 2)), "mov", prepare=lambda film: film.set_display_rotation(-90)
    )
    for golden, source, more in (
        (edit, turned, {}),
        (animation, encode_image(Image.fromarray(animation.input_image)), {"num_frames": 5}),
    ):
        reply = lance.post(f"{VIDEOS}/sync", data=QUICK | AS_LANCES_AUTHORS | more, files={"input_reference": source})
        assert list(decode_video(reply.content)[0].shape[:3]) == golden.output_thw


def test_lance_states_its_limits(lance):
    long = video_url(encode_video(numbered_frames(62, 16, 16), rate=1))
    for reply, name, words in (
        (lance.post(VIDEOS, json=QUICK | {"size": "1280x720"}), "size", "to 1024 pixels"),
        (lance.post(VIDEOS, json=QUICK | {"seconds": "12"}), "seconds", "121 frames"),
        (lance.post(VIDEOS, json=QUICK | {"video": long}), "video", "at most 15 seconds"),
        (lance.post(VIDEOS, json=QUICK | {"video": long[:402]}), "video", "damaged"),
        (ask(lance, [{"video_url": long}], "What?"), "messages", "at most 60 seconds"),
    ):
        assert (refused_param(reply), words in reply.text) == (name, True), reply.text


def test_bagel_generates_or_answers_on_one_route():
    with serve_in_process(model=str(BAGEL)) as bagel:
        golden = case("bagel", "t2i")
        extra = {"height": 48, "width": 80, "seed": golden.seed, "extra_params": golden.settings}
        content = ask(bagel, [], golden.prompt, extra_body=extra).json()["choices"][0]["message"]["content"]
        assert pixel_distance(decode_image(content[0]["image_url"]["url"]), Image.fromarray(golden.output_image)) <= 1

        golden = case("bagel", "understand")
        picture = {"image_url": {"url": data_url(Image.fromarray(golden.input_image))}}
        reply = ask(bagel, [picture], golden.prompt, extra_params=golden.settings)
        assert reply.json()["choices"][0]["message"]["content"] == golden.output_text
        assert (
            refused_param(ask(bagel, [{"video_url": video_url(encode_video(numbered_frames(2)))}], "What?"))
            == "messages"
        )
        assert "makes no video" in bagel.post(VIDEOS, json=QUICK).text
