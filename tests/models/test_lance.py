"""Lance against what its authors' code computes."""

from unittest import mock

import numpy as np
import pytest
import torch

from stages.errors import BadRequest
from stages.families import open_model
from stages.models.lance import RELEASED, resizing, sizes
from stages.models.lance.stage import ImageStage
from stages.mot.flow import resized, size_of
from stages.requests.video import Clip, VideoRequest
from stages.sizes import Size
from stages.video.mp4 import Mp4Writer
from tests.support.models.mot_stages import LANCE, MotStages, case, max_difference, velocities


@pytest.fixture(scope="module")
def lance():
    return MotStages(LANCE)


def clip_of(golden):
    picked = sizes.pick_as_reference(len(golden.input_video), 12)
    assert picked == golden.sampled_frame_indices
    return Clip(golden.input_video[picked], 12)


def film(lance, golden):
    """The frames that go to the video codec."""
    settings, first = golden.settings, getattr(golden, "input_image", None)
    clip = clip_of(golden) if hasattr(golden, "input_video") else None
    if "video_width" in settings:
        size = Size(settings["video_width"], settings["video_height"])
    else:
        size = sizes.VIDEOS.given(settings).like(size_of(clip.frames if clip else first))
    count = len(clip.frames) if clip else settings["num_frames"]
    request = VideoRequest(
        golden.prompt, sizes.VIDEOS.frame(size), count, 12, 1, 1, golden.seed, first, clip, False, settings
    )
    with mock.patch.object(Mp4Writer, "add", autospec=True, side_effect=Mp4Writer.add) as add:
        (video,) = lance.run(lance.model.tasks["video"], request)
    pieces = [call.args[1] for call in add.call_args_list]
    assert [len(piece) for piece in pieces] == [1] + [4] * (video.frames // 4)
    return np.concatenate(pieces)


@pytest.mark.parametrize("name", ["t2i", "image_edit", "t2v", "i2v", "video_edit"])
def test_pictures_and_videos_are_the_authors(lance, name, monkeypatch):
    golden, real = case("lance", name), ImageStage.noise
    if hasattr(golden, "vae_encode_noise"):  # which the authors draw without a seed
        stored = torch.tensor(golden.vae_encode_noise).permute(3, 0, 1, 2)
        monkeypatch.setattr(ImageStage, "noise", lambda *args: (real(*args)[0], stored))
    with velocities() as seen:
        frames = lance.generate_case(golden)[None] if golden.output_thw[0] == 1 else film(lance, golden)
    assert max_difference(seen[0], golden.first_velocity) < 1e-4
    assert max_difference(lance.latents, golden.final_latents) < 1e-4
    assert list(frames.shape[:3]) == golden.output_thw
    if stride := getattr(golden, "decoded_stride", None):
        golden.output_frames = np.rint((golden.decoded_strided.transpose(1, 2, 3, 0) + 1) * 127.5)
    assert max_difference(frames[:, ::stride, ::stride], golden.output_frames) <= 1


@pytest.mark.parametrize("name", ["x2t_image", "x2t_video"])
def test_answers_are_the_authors(lance, name):
    golden = case("lance", name)
    shown = golden.input_image if name == "x2t_image" else clip_of(golden)
    assert lance.ask(shown, golden.prompt, **golden.settings) == (golden.output_ids, golden.output_text)


def test_sources_are_fitted_and_sampled_as_by_the_authors():
    assert sizes.buckets(768) == [(1152, 496), (1024, 576), (896, 672), (768, 768), (672, 896), (576, 1024)]
    assert sizes.buckets(640) == [(976, 416), (848, 480), (752, 560), (640, 640), (560, 752), (480, 848)]
    assert [len(sizes.pick_as_reference(*video)) for video in ((1, 30), (3, 30), (24, 23.976), (297, 30))] == [
        1,
        1,
        9,
        69,
    ]
    nearly, size = np.random.default_rng(0).integers(0, 256, (40, 30, 3), np.uint8), Size(224, 304)
    assert np.array_equal(resizing.centre_cropped(nearly[None], size)[0], resized(nearly, size))  # no column is cut


def test_only_an_edit_may_pass_the_position_table(lance):
    with pytest.raises(BadRequest, match="to 1024 pixels"):
        lance.generate(size=sizes.WIDEST)
    assert sizes.PICTURES.frame(sizes.PICTURES.like(Size(2100, 900))).canvas == (1152, 496)
    places = lance.stages["mot"].context_encoder.vision.position_embeddings
    assert torch.equal(places((1, 1, 72))[64:], places((1, 2, 64))[64:72])


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"validation_num_timesteps": 0}, "1"),
        ({"resolution": "4k"}, "video_480p"),
        ({"cfg_renorm_type": "x"}, "channel"),
    ],
)
def test_a_refusal_names_the_option_and_the_limit(lance, options, limit):
    with pytest.raises(BadRequest) as refusal:
        lance.generate(size=(32, 32), **options)
    assert refusal.value.field == f"extra_params.{next(iter(options))}"
    assert limit in refusal.value.cause


@pytest.mark.parametrize(("root", "dummy"), [(LANCE, False), (RELEASED, True)])
def test_a_subfolder_picks_one_set_of_weights(root, dummy):
    both, still, moving = (open_model(f"{root}{end}", dummy=dummy) for end in ("", "/Lance_3B", "/Lance_3B_Video"))
    names = [[spec.name for spec in model.stages] for model in (both, still, moving)]
    assert names == [["mot", "mot_video", "vae"], ["mot", "vae"], ["mot_video", "vae"]]
    assert (still.tasks.get("video"), still.tasks["text"].sight.clips) == (None, None)
    assert "video" in moving.tasks
