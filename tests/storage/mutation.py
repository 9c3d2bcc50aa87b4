"""Seeded damage to containers and to text, for the tests of every reader."""

import hashlib
import json

ODD_VALUES = (
    *(None, True, False, "", "x", "\ud800", [], {}, [[]], [0], [-1], [2**40], [1] * 40, [0, 2**30], [2**15, 2**15]),
    *(0, 1, 2, 3, -1, 17, 200, 2**31, 2**63, -(2**63), 10**400, 0.5, -0.0, 1e308, 5e-324, float("nan"), float("inf")),
)


def split(data):
    """The header, and the tensors' bytes without the checksum."""
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:-32]


def sealed(content):
    return content + hashlib.sha256(content).digest()


def join(header, body):
    text = json.dumps(header, separators=(",", ":")).encode()
    return sealed(len(text).to_bytes(8, "little") + text + body)


def with_fields(data, change):
    """The same file with a right checksum, after `change` has edited its fields in place."""
    header, body = split(data)
    change(fields := json.loads(header["__metadata__"]["fields"]))
    header["__metadata__"]["fields"] = json.dumps(fields)
    return join(header, body)


def _places(tree):
    for key in range(len(tree)) if isinstance(tree, list) else tree:
        yield tree, key
        if isinstance(tree[key], list | dict):
            yield from _places(tree[key])


def mutate_json(tree, random):
    places = list(_places(tree))
    parent, key = random.choice(places)
    value, way = parent[key], random.random()
    if way < 0.15:
        del parent[key]
    elif way < 0.3:
        other, other_key = random.choice(places)
        parent[key] = json.loads(json.dumps(other[other_key]))
    elif way < 0.6 and type(value) in (int, float):
        parent[key] = random.choice((value + 1, value - 1, value * 2, -value))
    elif way < 0.6 and isinstance(value, list):
        parent[key] = random.choice((value * 2, value[::-1], value[:-1]))
    else:
        parent[key] = random.choice(ODD_VALUES)


def mutate_bytes(data, random):
    data = bytearray(data)
    for _ in range(random.choice((1, 1, 2, 8))):
        at, source, length = random.randrange(len(data) + 1), random.randrange(len(data) + 1), random.randint(1, 16)
        way = random.randrange(5)
        if way == 0:
            del data[at : at + length]
        elif way == 1:
            data[at:at] = data[source : source + length]
        else:
            piece = (random.randbytes(1), b"\xff" * length, data[source : source + length])[way - 2][: len(data) - at]
            data[at : at + len(piece)] = piece
    return bytes(data)


def mutate_container(data, random):
    """Most mutants get a right checksum, so that they reach the checks behind it."""
    way, (header, body) = random.random(), split(data)
    if way < 0.05:
        return data[: random.randrange(len(data))]
    if way < 0.1:
        return mutate_bytes(data, random)
    if way < 0.2:
        return sealed(mutate_bytes(data[:-32], random))
    if way < 0.3:
        mutate_json(header, random)
        return join(header, body)
    if way < 0.5 and body:
        tensors = [entry["data_offsets"] for name, entry in header.items() if name not in ("__metadata__", "checksum")]
        start, stop = random.choice(tensors)
        piece = mutate_bytes(body[start:stop], random)[: stop - start].ljust(stop - start)
        return join(header, body[:start] + piece + body[stop:])
    return with_fields(data, lambda fields: mutate_json(fields, random))
