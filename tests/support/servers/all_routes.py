"""An in-process server of tiny models that serves every route, for tests of third-party clients."""

from tests.support.api_client import GENERATIONS, encode_image, images_of
from tests.support.models import tiny_glm, tiny_speech
from tests.support.models.mot_stages import LANCE
from tests.support.servers.in_process import serve_in_process

HELLO, PHOTO = [{"role": "user", "content": "Hello"}], encode_image(tiny_glm.photo(64, 64))


def serve_all_routes(folder):
    """The defaults keep small and repeatable what these clients give no fields for."""
    drawn = {"size": "32x32", "num_inference_steps": 2, "seed": 1, "max_tokens": 4, "num_frames": 5}
    defaults = drawn | {"extra_params": {"resolution": "video_192p"}, "speech": {"seed": 1, "max_new_tokens": 6}}
    defaults |= {"video": {"flow_shift": 9}}
    voice = {"speech_model": str(tiny_speech.save_qwen3_tts(folder)), "aligner": "none"}
    return serve_in_process(model=str(LANCE), served_model_name="tiny", defaults=defaults, **voice)


def default_image(http, **fields):
    return images_of(http.post(GENERATIONS, json={"prompt": "Hello", **fields}))[0]
