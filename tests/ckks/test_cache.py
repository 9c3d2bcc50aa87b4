from collections import Counter

import pytest

from ringloom.ckks import cache as caching
from ringloom.ckks.cache import EAGER_BYTES, Cache
from ringloom.support import memory


class Owner:
    pass


def misses(cache, owner, names, sizes, is_weight=False):
    """How often each name had to be made, by the cache or by its caller."""
    made = Counter()
    for name in names:
        if cache.get(owner, name, sizes[name], lambda name=name: made.update([name]) or name, "cpu", is_weight) is None:
            made[name] += 1
        assert cache.nbytes <= cache.budget
    return made


def test_what_is_used_often_takes_the_place_of_what_came_first():
    cache, owner, sizes = Cache(10), Owner(), {"a": 4, "b": 3, "c": 3, "hot": 6}
    call = ["a", "b", "c", *["hot"] * 40]
    assert misses(cache, owner, call, sizes)["hot"] == 5
    assert misses(cache, owner, 3 * call, sizes) == {"a": 3, "b": 3}


def test_a_cycle_that_does_not_fit_keeps_its_start():
    cache, owner, sizes = Cache(3), Owner(), dict.fromkeys("abcde", 1)
    assert misses(cache, owner, "abcde" * 20, sizes) == {"a": 1, "b": 1, "c": 1, "d": 20, "e": 20}


def test_nothing_is_lost_to_an_entry_that_would_still_not_fit():
    cache, owner, sizes = Cache(10), Owner(), {"a": 4, "huge": 11}
    assert misses(cache, owner, ["a", *["huge"] * 40, "a"], sizes) == {"a": 1, "huge": 40}


def test_weights_displace_nothing():
    cache, owner, sizes = Cache(4), Owner(), {"key": 4, "weight": 4}
    misses(cache, owner, ["key"], sizes)
    assert misses(cache, owner, ["weight"] * 40, sizes, is_weight=True) == {"weight": 40}
    assert not misses(cache, owner, ["key"], sizes)


def test_past_the_first_bytes_an_entry_has_to_earn_its_place():
    cache, owner, sizes = Cache(10**12), Owner(), {"early": EAGER_BYTES, "weight": 1, "matrix": 1}
    assert misses(cache, owner, ["early", "weight"] * 5, sizes, is_weight=True) == {"early": 1, "weight": 2}
    assert misses(cache, owner, ["matrix"] * 5, sizes) == {"matrix": 1}
    found = [cache.get(owner, "key", 1, lambda: "key", "cpu", worth=1 / 16) for _ in range(40)]
    assert 16 <= found.index("key") + 1 <= 20


@pytest.mark.parametrize(("total", "available", "limit"), [(64, 63, 48), (64, 7, 6), (16, 80, 12)])
def test_the_default_follows_what_the_process_can_have(total, available, limit, monkeypatch):
    monkeypatch.setattr(memory, "total", lambda: total * 10**9)
    monkeypatch.setattr(memory, "available", lambda: available * 10**9)
    monkeypatch.setattr(caching, "_resident", lambda: 10**9)
    monkeypatch.setattr(caching, "_host_limit", caching._host_limit.__wrapped__)
    room, owner = (limit - 1) * 10**9, Owner()
    assert Cache().get(owner, "fits", room, lambda: "kept", "cpu") == "kept"
    assert Cache().get(owner, "does not", room + 1, lambda: "kept", "cpu") is None
    assert Cache().leaving_room(2 * 10**9, 0).budget == room - 2 * 10**9
