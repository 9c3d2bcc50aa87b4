"""A small circuit with a product and a rotation, and parties for it."""

from functools import cache
from typing import NamedTuple

import torch

import ringloom as rl

X, Y = torch.linspace(-1, 1, 6, dtype=torch.float64), torch.linspace(1, -0.5, 6, dtype=torch.float64)


def function(x, y):
    return {"products": x * y, "total": (x + y).sum()}


@cache
def circuit_for(parties=3):
    return rl.build(function, (X, Y), ranges=(-1, 1), security=None, parties=parties)


def new_parties(circuit, name="trial 7"):
    interface = circuit.interface
    return [interface.new_party(index, group=name, allow_insecure=True) for index in range(interface.parties)]


def first_messages(parties):
    commitments = [party.commitment() for party in parties]
    return [party.first_message(commitments) for party in parties]


class Formed(NamedTuple):
    parties: list
    first: list
    second: list
    group: rl.Group
    server: rl.Server

    def run(self, *inputs):
        return self.server(*(self.group.encrypt(x, input=at) for at, x in enumerate(inputs or (X, Y))))

    def shares(self, result):
        return [party.decryption_share(result) for party in self.parties]

    def compute(self, *inputs, **options):
        result = self.run(*inputs)
        return self.group.decrypt(result, self.shares(result), **options)


def form(circuit=None, name="trial 7"):
    circuit = circuit or circuit_for()
    parties = new_parties(circuit, name)
    first = first_messages(parties)
    second = [party.second_message(first) for party in parties]
    group = rl.Group(first, second)
    return Formed(parties, first, second, group, circuit.server(group.evaluation_keys))


def assert_right(values, expected=None, atol=1e-2):
    torch.testing.assert_close(values, function(X, Y) if expected is None else expected, atol=atol, rtol=0)
