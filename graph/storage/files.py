"""Files by name, in a folder or any fsspec store."""

import contextlib
import os
import re

import fsspec
from fsspec.implementations.local import LocalFileSystem

from graph.storage import space
from stages.errors import BadSetup

PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs", "sftp": "paramiko"}
CREDENTIALS = re.compile(r"(?<=://)([^/:@]*):[^/]*@|\?.*")  # a URL's password, and its query


class FileStore:
    def __init__(self, address: str, *, create: bool = True) -> None:
        try:
            # Other replicas write here too, so no listing is remembered.
            self.system, self.root = fsspec.url_to_fs(address, use_listings_cache=False)
            self.local = isinstance(self.system, LocalFileSystem)
            if create and self.local:
                os.makedirs(self.root, mode=0o700, exist_ok=True)
            elif create and not self.system.exists(self.root):
                self.system.makedirs(self.root, exist_ok=True)
        except ImportError as error:
            advice = f"pip install {package}" if (package := PACKAGES.get(address.partition(":")[0])) else error
            raise BadSetup(f"results_store: needs its driver: {advice}") from None
        except Exception as error:  # each driver has its own exception types
            raise BadSetup(f"results_store: cannot be opened: {error}") from None
        # The address without its credentials, so that it may be stored.
        self.location: str = self.root if self.local else CREDENTIALS.sub(lambda m: f"{m[1]}@" if m[1] else "", address)

    def write(self, name: str, content: bytes) -> None:
        """The file is durable once this returns."""
        if not self.local:
            return self.system.pipe_file(f"{self.root}/{name}", content)
        space.require_room(self.root, len(content))
        with open(f"{self.root}/{name}", "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        sync_folder(self.root)

    def read(self, name: str) -> bytes | None:
        try:
            return bytes(self.system.cat_file(f"{self.root}/{name}"))
        except FileNotFoundError:
            return None

    def exists(self, name: str) -> bool:
        return bool(self.system.exists(f"{self.root}/{name}"))

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.system.rm_file(f"{self.root}/{name}")

    def probe(self) -> None:
        """Tests that the store can be written, and raises what a write would raise."""
        if self.local:
            return space.probe(self.root)
        self.write(name := ".stagegraph-probe", bytes(space.PROBE_BYTES))
        self.remove(name)


def sync_folder(path: str | os.PathLike[str]) -> None:
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
