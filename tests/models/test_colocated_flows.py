"""The part of an image flow that calls only the denoiser and the VAE runs beside them, if they are colocated."""

import pytest

from graph.runtime.delegation import run_delegated
from graph.runtime.stage_client import Delegation
from tests.support.api_client import generate_image
from tests.support.servers.in_process import serve_in_process
from tests.support.servers.stand_ins import StandInHandle, with_arrays_replaced


@pytest.mark.parametrize(("family", "first"), [("glm", "ar"), ("qwen", "text_encoder")])
def test_latents_do_not_pass_through_the_ingress(request, monkeypatch, family, first):
    folder = request.getfixturevalue("checkpoint") if family == "glm" else request.getfixturevalue("qwen").folder
    sent, submit = [], StandInHandle.submit

    with serve_in_process(model=str(folder)) as client:

        def recording(handle, message, context=None, *more):
            sent.append("flow" if isinstance(message, Delegation) else handle.spec.name)
            if isinstance(message, Delegation):
                arrays = with_arrays_replaced(message, lambda part: getattr(part, "location", part))
                return run_delegated(arrays, client.links, context)
            return submit(handle, message, context, *more)

        apart = generate_image(client)
        monkeypatch.setattr(StandInHandle, "submit", recording)
        for stage in ("dit", "vae"):
            client.links[stage].colocated = frozenset({"dit", "vae"})
        assert generate_image(client).tobytes() == apart.tobytes()
    assert sent == [first, "flow"]
