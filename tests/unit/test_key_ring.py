"""What it costs to check a secret, and what is kept of one."""

import asyncio
import hashlib
import pickle
from unittest import mock

from graph.config.api_keys import ApiKey, digests_by_quick_hash, generate_secret, keys_in_environment, parse_keys
from graph.config.key_ring import KeyRing
from graph.config.schema import Config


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


def test_no_pickle_has_a_chosen_secrets_sha256():
    """Ray stores the pickles of the config and of the shared state, in Redis if the cluster has one."""
    config = Config(api_keys=["ann", generated := generate_secret()])
    assert hashlib.sha256(b"ann").hexdigest().encode() not in (sent := pickle.dumps(config))
    assert check(KeyRing(config.api_keys), "wrong", "ann") == ([False, True], 0)
    assert check(KeyRing(pickle.loads(sent).api_keys), generated, "ann", "wrong") == ([True, True, False], 1)


def test_an_ingress_takes_the_sha256_of_its_own_keys_from_its_environment(monkeypatch):
    monkeypatch.setenv("STAGEGRAPH_API_KEYS", "ann,stranger")
    (ring := KeyRing([stored("ann"), stored("bob")])).remember(digests_by_quick_hash(keys_in_environment()))
    assert check(ring, "ann") == ([True], 0)
    assert check(ring, "stranger", "bob") == ([False, True], 2)
    monkeypatch.setenv("STAGEGRAPH_API_KEYS", "[{")
    assert keys_in_environment() == ()
