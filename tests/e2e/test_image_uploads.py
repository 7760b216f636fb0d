"""Pictures as people have them give the same edit as the plain RGB picture that they show."""

import http.server
import io
import threading

import numpy as np
import pytest
from PIL import Image

from tests.support.api_client import EDITS, QUICK, edit, encode_image, images_of, pixel_distance
from tests.support.models.tiny_glm import photo

SOURCE = photo(96, 64)


def rgba():
    image, shown = SOURCE.convert("RGBA"), SOURCE.copy()
    image.paste((9, 9, 9, 0), (0, 0, 40, 64))
    shown.paste("white", (0, 0, 40, 64))
    return encode_image(image), shown


def palette():
    image = SOURCE.quantize(16)
    shown = np.where(np.asarray(image)[..., None] == 3, 255, np.asarray(image.convert("RGB")))
    return encode_image(image, transparency=3), Image.fromarray(shown.astype(np.uint8))


def grey():
    return encode_image(SOURCE.convert("L")), SOURCE.convert("L").convert("RGB")


def sixteen_bit():
    return encode_image(Image.fromarray(np.asarray(SOURCE.convert("L")).astype(np.uint16) * 257)), grey()[1]


def webp():
    return encode_image(SOURCE, "WEBP", lossless=True), SOURCE


def decoded(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def cmyk_jpeg():
    data = encode_image(SOURCE.convert("CMYK"), "JPEG", quality=98)
    assert pixel_distance(decoded(data), SOURCE) < 16
    return data, decoded(data)


def phone_photo():
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned a quarter clockwise
    data = encode_image(SOURCE, "JPEG", exif=exif)
    return data, Image.fromarray(np.rot90(decoded(data), -1))


@pytest.mark.parametrize("make", [rgba, palette, grey, sixteen_bit, webp, cmyk_jpeg, phone_photo])
def test_upload(client, make):
    data, shown = make()
    ours, plain = (images_of(edit(client, file, size="auto"))[0] for file in (data, encode_image(shown)))
    assert ours.size == shown.size
    assert pixel_distance(ours, plain) == 0


@pytest.mark.parametrize("size", [(1, 1), (75, 50), (701, 333)])
def test_a_source_off_the_grid_or_outside_the_models_range(client, size):
    assert images_of(edit(client, encode_image(photo(*size)), size="auto"))[0].size == tuple(
        max(side, 32) for side in size
    )


def test_a_url_is_fetched_only_from_an_allowed_host(client):
    seen = []

    class Files(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.path)
            self.send_response(302 if self.path == "/moved" else 200)
            self.send_header("location", "/picture")
            self.end_headers()
            self.wfile.write(encode_image(SOURCE))

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Files) as files:
        threading.Thread(target=files.serve_forever, daemon=True).start()
        allowed, other = (f"http://{host}:{files.server_port}" for host in ("127.0.0.1", "localhost"))
        fetched, unlisted, moved = (
            client.post(EDITS, data=QUICK | {"url": url})
            for url in (f"{allowed}/picture", f"{other}/other", f"{allowed}/moved")
        )
        files.shutdown()
    assert pixel_distance(images_of(fetched)[0], images_of(edit(client, encode_image(SOURCE)))[0]) == 0
    assert "allowed_media_hosts" in unlisted.json()["error"]["message"]
    assert "302" in moved.json()["error"]["message"]
    assert seen == ["/picture", "/moved"]
