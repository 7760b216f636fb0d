"""What it costs to check a secret, and what is kept of one."""

import asyncio
import hashlib
from unittest import mock

from graph.config.api_keys import ApiKey, generate_secret, parse_keys
from graph.config.key_ring import KeyRing


def stored(secret):
    """The key as it comes back from the database."""
    return ApiKey.model_validate(parse_keys([secret])[0].model_dump(mode="json"))


def check(ring, *secrets):
    """Which are accepted, and how many slow hashes that took."""
    with mock.patch("hashlib.pbkdf2_hmac", wraps=hashlib.pbkdf2_hmac) as slow:
        return [asyncio.run(ring.authenticate(each.encode())) is not None for each in secrets], slow.call_count


def test_no_secret_costs_a_slow_hash_with_the_configs_keys_and_generated_ones():
    ring = KeyRing([*parse_keys(["ann"]), stored(generated := generate_secret())])
    wrong = "", "an", generate_secret(), *(key.digest for key in ring.keys)
    assert check(ring, *wrong, "ann", generated) == ([False] * 5 + [True, True], 0)
    ring.replace_all(ring.keys[1:])
    assert check(ring, "ann", generated) == ([False, True], 0)


def test_a_chosen_secret_is_stored_only_as_its_slow_hash_and_costs_that_until_its_first_use():
    [key] = parse_keys(["bob"])
    assert key.digest == hashlib.pbkdf2_hmac("sha256", b"bob", b"stagegraph owner", 10_000, 16).hex()
    assert hashlib.sha256(b"bob").hexdigest() not in key.model_dump_json() + repr(key)
    ring = KeyRing([*parse_keys(["ann"]), stored("bob")])
    assert check(ring, "ann") == ([True], 0)
    assert check(ring, "wrong", "bob") == ([False, True], 2)
    assert check(ring, "wrong", "bob") == ([False, True], 0)


def test_only_the_configs_first_key_inherits():
    ann, bob, renewed = parse_keys([{"name": "ann", "key": "a"}, "b"]) + parse_keys([{"name": "ann", "key": "new"}])
    ring, opened = KeyRing([ann, bob]), KeyRing()
    ring.put(renewed)
    opened.put(ann)
    assert (ring.heir, opened.heir) == (renewed, None)
    ring.replace_all([bob])
    assert ring.heir is None
