"""The API keys that a server has now: those of its config, with the changes that were made while it ran."""

import asyncio
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

from graph.config.api_keys import ApiKey, digest_of, digests_by_quick_hash, quick_hash_of
from stages.errors import Conflict


class KeyRing:
    """A change replaces the tuple `keys`, so a thread that has read it has one consistent set."""

    def __init__(self, keys: Iterable[ApiKey] = ()) -> None:
        self.keys: tuple[ApiKey, ...] = ()
        self.required = False  # whether a request needs a key. The removal of a key never opens the server
        self._digests: dict[str, str] = {}  # by the secret's SHA-256, where that is known
        self._hasher = ThreadPoolExecutor(1, "keys")
        self.replace_all(keys)
        self._first = self.keys[0] if self.keys else None

    @property
    def heir(self) -> ApiKey | None:
        """The config's first key, which gets what was stored with no keys. Any other key may be a stranger's."""
        return (self.find(self._first.label) or self.current(self._first)) if self._first else None

    async def authenticate(self, secret: bytes) -> ApiKey | None:
        """An unknown secret costs the slow digest only while some key's SHA-256 is unknown too."""
        quick = quick_hash_of(secret)
        if (digest := self._digests.get(quick)) is None and secret and len(self._digests) < len(self.keys):
            digest = await asyncio.wrap_future(self._hasher.submit(digest_of, secret))
        if key := self._by_digest.get(digest or ""):
            self._digests[quick] = key.digest
        return key

    def remember(self, digests: Mapping[str, str]) -> None:
        """Takes digests by their secrets' SHA-256, and keeps those of its own keys."""
        self._digests |= {quick: digest for quick, digest in digests.items() if digest in self._by_digest}

    def find(self, label: str) -> ApiKey | None:
        """The key with this name, or with this label if it has no name."""
        return self._by_label.get(label)

    def current(self, key: ApiKey) -> ApiKey | None:
        """The key that has this one's secret now, for a WebSocket that may have been open through changes."""
        return self._by_digest.get(key.digest)

    def put(self, key: ApiKey) -> None:
        """Adds a key. It takes the place of the one with its name, and of an unnamed one with its secret."""
        if (other := self._by_digest.get(key.digest)) and other.name not in (None, key.name):
            raise Conflict(f"key: is already the secret of the key {other.name!r}")
        replaced = (key if each.label == key.label or each.digest == key.digest else each for each in self.keys)
        self.replace_all(dict.fromkeys((*replaced, key)))

    def replace_all(self, keys: Iterable[ApiKey]) -> None:
        keys = tuple(keys)
        self._by_digest, self._by_label = {key.digest: key for key in keys}, {key.label: key for key in keys}
        self._digests = {quick: digest for quick, digest in self._digests.items() if digest in self._by_digest}
        self._digests |= digests_by_quick_hash(keys)
        self.keys, self.required = keys, self.required or bool(keys)
