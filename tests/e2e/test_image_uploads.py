"""Pictures as people have them give the same edit as the plain RGB picture that they show."""

import http.server
import io
import threading

import numpy as np
import pytest
from PIL import Image

from tests.support.api_client import EDITS, QUICK, distance, edit, pictures, saved
from tests.support.models.tiny_glm import photo

SOURCE = photo(96, 64)


def rgba():
    image, shown = SOURCE.convert("RGBA"), SOURCE.copy()
    image.paste((9, 9, 9, 0), (0, 0, 40, 64))
    shown.paste("white", (0, 0, 40, 64))
    return saved(image), shown


def palette():
    image = SOURCE.quantize(16)
    shown = np.where(np.asarray(image)[..., None] == 3, 255, np.asarray(image.convert("RGB")))
    return saved(image, transparency=3), Image.fromarray(shown.astype(np.uint8))


def grey():
    return saved(SOURCE.convert("L")), SOURCE.convert("L").convert("RGB")


def sixteen_bit():
    return saved(Image.fromarray(np.asarray(SOURCE.convert("L")).astype(np.uint16) * 257)), grey()[1]


def webp():
    return saved(SOURCE, "WEBP", lossless=True), SOURCE


def decoded(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def cmyk_jpeg():
    data = saved(SOURCE.convert("CMYK"), "JPEG", quality=98)
    assert distance(decoded(data), SOURCE) < 16
    return data, decoded(data)


def phone_photo():
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned a quarter clockwise
    data = saved(SOURCE, "JPEG", exif=exif)
    return data, Image.fromarray(np.rot90(decoded(data), -1))


@pytest.mark.parametrize("make", [rgba, palette, grey, sixteen_bit, webp, cmyk_jpeg, phone_photo])
def test_upload(client, make):
    data, shown = make()
    ours, plain = (pictures(edit(client, file, size="auto"))[0] for file in (data, saved(shown)))
    assert ours.size == shown.size
    assert distance(ours, plain) == 0


@pytest.mark.parametrize("size", [(1, 1), (75, 50), (701, 333)])
def test_a_source_off_the_grid_or_outside_the_models_range(client, size):
    assert pictures(edit(client, saved(photo(*size)), size="auto"))[0].size == tuple(max(side, 32) for side in size)


def test_a_url_is_fetched_only_from_an_allowed_host(client):
    seen = []

    class Files(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.path)
            self.send_response(302 if self.path == "/moved" else 200)
            self.send_header("location", "/picture")
            self.end_headers()
            self.wfile.write(saved(SOURCE))

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Files) as files:
        threading.Thread(target=files.serve_forever, daemon=True).start()
        allowed, other = (f"http://{host}:{files.server_port}" for host in ("127.0.0.1", "localhost"))
        fetched, unlisted, moved = (
            client.post(EDITS, data=QUICK | {"url": url})
            for url in (f"{allowed}/picture", f"{other}/other", f"{allowed}/moved")
        )
        files.shutdown()
    assert distance(pictures(fetched)[0], pictures(edit(client, saved(SOURCE)))[0]) == 0
    assert "allowed_media_hosts" in unlisted.json()["error"]["message"]
    assert "302" in moved.json()["error"]["message"]
    assert seen == ["/picture", "/moved"]
