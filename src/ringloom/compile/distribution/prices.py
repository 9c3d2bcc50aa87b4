"""The seconds that work takes on one rank, and that a ciphertext takes between ranks."""

import math
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from ringloom.ckks import CkksConfig, State
from ringloom.ckks.block_matrix import BlockMatrix
from ringloom.ckks.evaluators.cost import CostCounter
from ringloom.compile.analysis.depths import UNKNOWN_ROUNDS, known_rounds
from ringloom.compile.planning.costs import Costs
from ringloom.compile.tensor.emitter import Materials, constant_of
from ringloom.ir import state_of
from ringloom.ir.dialects import ckks

# Nothing is known of a condition, so its two branches count alike.
_CHANCE_OF_A_BRANCH = 0.5


@dataclass(frozen=True)
class Network:
    """A message takes `latency` seconds, and its bytes over `bandwidth`. The defaults are those of 10 Gb Ethernet."""

    latency: float = 100e-6
    bandwidth: float = 1.2e9


class Prices:
    """A broadcast goes down a binary tree, and an all-reduce twice around a ring. Each starts with a header.

    Work has its price under the default cost model, since every rank has to reach the same schedule on its own.
    """

    def __init__(self, config: CkksConfig, materials: Materials, ranks: int, network: Network) -> None:
        self.config, self.ranks, self._materials, self._network = config, ranks, materials, network
        self._costs = Costs(config, materials)
        self._seconds: dict[Operation, float] = {}
        self._hops = math.ceil(math.log2(ranks))

    def matrix(self, op: Operation) -> BlockMatrix | None:
        """The diagonals of a linear transform that may be divided."""
        if isinstance(op, ckks.BlockTransform) and op.get("rescale", True):
            matrix: BlockMatrix | None = constant_of(op.operands[-1], self._materials)
            return matrix
        return None

    def operation(self, op: Operation) -> float:
        if op not in self._seconds:
            self._seconds[op] = self._costs.ckks(op).seconds
        return self._seconds[op]

    def transform(self, op: Operation, matrix: BlockMatrix) -> float:
        """The seconds of `op` with some of its diagonals."""
        counter, facts = CostCounter(self.config), state_of(op.operands[0])
        counter.block_transform([State(facts["depth"], facts["scale"])] * matrix.inputs, matrix)
        return counter.seconds

    @staticmethod
    def rounds(op: Operation) -> float:
        """How often each of an operation's regions is expected to run."""
        if isinstance(op, scf.IfOp):
            return _CHANCE_OF_A_BRANCH
        rounds = known_rounds(op)
        return UNKNOWN_ROUNDS if rounds is None else rounds

    def _wire(self, value: SSAValue) -> float:
        facts = state_of(value)
        words = facts["components"] * len(self.config.basis(facts["depth"])) * self.config.n
        return 8 * words / self._network.bandwidth

    def send(self, value: SSAValue) -> float:
        return 2 * self._network.latency + self._wire(value)

    def broadcast(self, value: SSAValue) -> float:
        return self._hops * self.send(value)

    def all_reduce(self, value: SSAValue) -> float:
        steps = 2 * (self.ranks - 1)
        return (self._hops + steps) * self._network.latency + steps / self.ranks * self._wire(value)
