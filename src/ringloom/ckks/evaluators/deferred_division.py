"""Lets a rescale share the division of the relinearization before it, which an engine sees one call at a time."""

from functools import cached_property

from ringloom.ckks import operations
from ringloom.ckks.evaluators.kernels import KernelEvaluator
from ringloom.ckks.state import Adjustment, State
from ringloom.ckks.values import Value
from ringloom.rns import Residues, Runner
from ringloom.support.arrays import Array, Place


class _Undivided(Residues):
    """A relinearized ciphertext that is still raised. It is divided by P when its data is first read."""

    def __init__(self, runner: Runner, raised: Residues, basis: range) -> None:
        self.__dict__.update(runner=runner, raised=raised, basis=basis, batch=raised.batch_shape)

    @cached_property
    def data(self) -> Array:
        fields = self.__dict__
        raised = fields.get("raised")
        if raised is not None:
            fields["data"] = fields["runner"].run(operations.divide, raised, self.basis).data
            fields["raised"] = None
        return fields["data"]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.__dict__["batch"]

    @property
    def device(self) -> Place:
        return self.__dict__["runner"].device

    def __reduce__(self) -> tuple[type, tuple[Array, range]]:
        return Residues, (self.data, self.basis)


class DeferringEvaluator(KernelEvaluator):
    """For odd moduli, rounding once or twice is the same."""

    def _relinearize(self, x: Value, result: State) -> Value:
        key, switching = self.key("relinearization", x.depth), self.config.switching(x.depth)
        raised = self.runner.run(operations.relinearize, x.residues, key, switching, switching.basis)
        return self._result(result, _Undivided(self.runner, raised, switching.modulus), x)

    def adjusted(self, x: Value, adjustment: Adjustment) -> Value:
        raised = x.residues.__dict__.get("raised")
        if raised is None or adjustment.factor != 1 or adjustment.depth != x.depth:
            return super().adjusted(x, adjustment)
        basis = self.config.basis(adjustment.result.depth)
        return self._result(adjustment.result, self.runner.run(operations.divide, raised, basis), x)
