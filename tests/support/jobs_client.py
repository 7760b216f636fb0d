"""A client's side of video jobs."""

import collections

from PIL import Image

from tests.support.api_client import data_url, wait_until
from tests.support.videos import VIDEOS, encode_video, numbered_frames, video_url

JOB_FIELDS = [
    {},
    {"seconds": 1, "fps": 5, "width": 32, "true_cfg_scale": 2, "quality": "lossless", "shift": 1.5, "flow_shift": 3},
    {"input_reference": data_url(Image.fromarray(numbered_frames(4, 48, 32)[3]))},
    {"input_reference": video_url(encode_video(numbered_frames(18, 48, 32)))},
]


def create_job(api, prompt, **fields):
    return api.post(VIDEOS, json={"prompt": prompt, **fields}).raise_for_status().json()


def wait_for_job(api, job, status="completed"):
    return wait_until(lambda: (now := api.get(f"{VIDEOS}/{job['id']}").json())["status"] == status and now, 20)


def job_content(api, job):
    return api.get(f"{VIDEOS}/{wait_for_job(api, job)['id']}/content").raise_for_status().content


def job_ids(api):
    return [job["id"] for job in api.get(VIDEOS, params={"limit": 100, "order": "asc"}).json()["data"]]


def run_counts(folder):
    return collections.Counter((folder / "runs").read_text().splitlines())


def with_key(api, key):
    api.headers["authorization"] = f"Bearer {key}"
    return api


def job_status(api, job):
    reply = api.get(f"{VIDEOS}/{job['id']}")
    return reply.json()["status"] if reply.is_success else reply.status_code
