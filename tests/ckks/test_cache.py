from collections import Counter

from ringloom.ckks.cache import Cache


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
