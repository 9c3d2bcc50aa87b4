"""Lets a rescale share the division of the relinearization before it, which an engine sees one call at a time."""

from functools import cached_property

from ringloom.ckks import operations
from ringloom.ckks.evaluators.kernels import KernelEvaluator
from ringloom.ckks.state import Adjustment, State
from ringloom.ckks.values import Value
from ringloom.rns import Residues, Runner
from ringloom.rns.tracing import Deferred
from ringloom.support.arrays import Array


class _Undivided(Deferred):
    """A relinearized ciphertext that is still raised. It is divided by P when its data is first read."""

    def __init__(self, runner: Runner, raised: Residues, basis: range) -> None:
        super().__init__(basis, raised.batch_shape, runner.device, runner=runner, raised=raised)

    @cached_property
    def data(self) -> Array:
        fields = self.__dict__
        raised = fields.get("raised")
        if raised is not None:
            fields["data"] = fields["runner"].run(operations.divide, raised, self.basis).data
            fields["raised"] = None
        return fields["data"]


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
