"""Divides the service's memory among running jobs, encoded weights and clients' keys."""

from dataclasses import dataclass

from ringloom.circuit.circuit import Circuit
from ringloom.circuit.execution import QUEUE_SHARE, queue_bytes
from ringloom.ckks.cache import Cache
from ringloom.client.connection import messages
from ringloom.compile.planning.costs import Costs
from ringloom.compile.planning.memory import fixed_bytes, reused_bytes, working_bytes
from ringloom.ir import state_of
from ringloom.ir.dialects import ckks
from ringloom.support.errors import DeviceError

SPOOL_BYTES = 1 << 19
"""A request or a result waits in memory up to this size, and beyond it on disk."""
# The Python objects of a linked program, for each CKKS operation.
_LINKED_BYTES = 8 << 10


@dataclass(frozen=True)
class Budget:
    """So many jobs run at once, and so many clients stay in memory. They all share `cache`.

    Each job has `queue` bytes for its queue of kernels.
    """

    workers: int
    clients: int
    cache: Cache
    queue: int


@dataclass(frozen=True)
class Needs:
    """In bytes. A client needs its `keys`; with what is `reused` and the `weights` at hand, a job is faster.

    So it is with a `queue` of kernels.
    """

    fixed: int
    job: int
    keys: int
    reused: int
    weights: int
    queue: int = 0

    @classmethod
    def of(cls, circuit: Circuit, queue: int) -> "Needs":
        interface, config, main = circuit.interface, circuit.config, circuit.program.function()
        costs = Costs(config, circuit.compilation.material_bindings)
        work = {op: costs.ckks(op) for op in main.body.walk()}
        limb = 8 * config.n
        results = sum(2 * limb * len(config.basis(state_of(y)["depth"])) for y in main.function_type.outputs)
        ciphertexts = messages.runs_per_job(interface) * (messages.input_memory(interface) + results)
        public_key = 2 * limb * len(config.ring.moduli)
        return cls(
            fixed=fixed_bytes(work) + queue * min(SPOOL_BYTES, messages.most_call_bytes(interface, 0)),
            job=working_bytes(circuit.program, config, work) - fixed_bytes(work) + ciphertexts + 2 * SPOOL_BYTES,
            keys=interface.keys.memory_bytes(config) + public_key + _LINKED_BYTES * len(work),
            reused=reused_bytes(config, interface.keys, work),
            weights=sum(each.encoded_bytes for op, each in work.items() if not isinstance(op, ckks.Bootstrap)),
            queue=queue_bytes(interface),
        )

    def for_clients(self, clients: int, workers: int) -> int:
        """The memory with which so many clients run at full speed."""
        return self.fixed + workers * (self.job + self.queue) + self.weights + clients * (self.keys + self.reused)

    def within(self, memory: int, workers: int) -> Budget:
        """The budget for so much memory. With too little for full speed, the cache shrinks first, then the workers."""
        if memory < (least := self.fixed + self.job + self.keys):
            raise DeviceError(
                f"Serving this circuit takes at least --memory {-(-least // 10**6)}MB, and {memory / 1e6:,.0f} MB are "
                "allowed. Allow more, or build it for a smaller example."
            )
        workers = min(workers, (memory - self.fixed) // (self.job + self.keys))
        clients = max(workers, (memory - self.for_clients(0, workers)) // (self.keys + self.reused))
        cached = memory - self.fixed - workers * self.job - clients * self.keys
        queue = min(self.queue, int(QUEUE_SHARE * cached) // workers)
        cached -= workers * queue
        return Budget(workers, clients, Cache(cached, min(cached, clients * self.reused)), queue)
