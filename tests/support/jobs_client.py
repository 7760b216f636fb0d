"""A client's side of video jobs."""

import collections

from PIL import Image

from tests.support.api_client import data_url, until
from tests.support.videos import VIDEOS, cards, filmed, video_url

KINDS = [
    {},
    {"seconds": 1, "fps": 5, "width": 32, "true_cfg_scale": 2, "quality": "lossless", "shift": 1.5, "flow_shift": 3},
    {"input_reference": data_url(Image.fromarray(cards(4, 48, 32)[3]))},
    {"input_reference": video_url(filmed(cards(18, 48, 32)))},
]


def begin(api, prompt, **fields):
    return api.post(VIDEOS, json={"prompt": prompt, **fields}).raise_for_status().json()


def once(api, job, status="completed"):
    return until(lambda: (now := api.get(f"{VIDEOS}/{job['id']}").json())["status"] == status and now, 20)


def content(api, job):
    return api.get(f"{VIDEOS}/{once(api, job)['id']}/content").raise_for_status().content


def listed(api):
    return [job["id"] for job in api.get(VIDEOS, params={"limit": 100, "order": "asc"}).json()["data"]]


def runs(folder):
    return collections.Counter((folder / "runs").read_text().splitlines())


def using(api, key):
    api.headers["authorization"] = f"Bearer {key}"
    return api


def status(api, job):
    reply = api.get(f"{VIDEOS}/{job['id']}")
    return reply.json()["status"] if reply.is_success else reply.status_code
