"""`Circuit`: a built function, with its weights and its plan."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringloom.circuit.checking import Check, compare, to_calls
from ringloom.circuit.report import Report, slowed
from ringloom.circuit.server import Server
from ringloom.ckks import CkksConfig, EvaluationKeys
from ringloom.ckks.costs.model import slowdown
from ringloom.ckks.costs.tally import REFERENCE_LOG_N
from ringloom.ckks.evaluators.clear import ClearEvaluator
from ringloom.ckks.keys.flooding import joint_deviation
from ringloom.ckks.layout import Floats, Layout
from ringloom.client import listing, results, tensors, validity
from ringloom.client.admission import admit
from ringloom.client.client import Client
from ringloom.client.interface import Interface
from ringloom.compile.checks.simulation import SlotSimulator
from ringloom.ir import Program, state_of
from ringloom.kernels import open_device
from ringloom.pipeline import Compilation
from ringloom.storage import Saveable
from ringloom.support.errors import FormatError, InputError, RingloomError
from ringloom.support.progress import track
from ringloom.support.trees import nest

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from ringloom.compile.frontends.model.reference import UserFunction
    from ringloom.compile.planning.plan import Plan
    from ringloom.compile.tensor.approximation.reference import Reference

# For a call of this length, the report times the machine more thoroughly.
_LONG_SECONDS = 5


@dataclass(frozen=True, eq=False, repr=False)
class Circuit(Saveable):
    """A function compiled for encrypted inputs, as `build` returns it. It holds the weights, so it stays on the server.

    Give `interface` to clients. `compilation` holds the program of CKKS operations and its materials.
    """

    interface: Interface
    compilation: Compilation
    summary: Report
    """The report with the cost model's times. `report()` scales those to this machine."""
    reference: "Reference | None" = None
    """The captured program before any approximation, which `check` compares with."""
    plan: "Plan | None" = None
    """The planned program on whole tensors, which `simulate` runs."""
    function: "tuple[UserFunction, tuple[Tensor, ...]] | None" = None
    """The user's function and the rounding error of each result, for `check`. No saved or pickled copy has it."""
    guard: Layout | None = None
    """The layout of the guard's evidence, which the program returns after the results. None without a guard."""

    @classmethod
    def from_compilation(cls, compilation: Compilation) -> "Circuit":
        """Makes a circuit of what `capture_model` and a circuit's pipeline gave. It is the last step of `build`.

        It checks the program's accuracy against the function once more, unless "check-accuracy" was the last pass to
        see it.
        """
        from ringloom.circuit.finishing import parts_of_circuit

        if not isinstance(compilation, Compilation):
            raise InputError(f"from_compilation takes a Compilation, not a {type(compilation).__name__}.")
        return cls(*parts_of_circuit(compilation))

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "function": None}

    @property
    def config(self) -> CkksConfig:
        """The CKKS parameters."""
        return self.interface.config

    @property
    def program(self) -> Program:
        """The planned CKKS operations, with one argument and one result for each ciphertext. The guard's come last."""
        return self.compilation.program

    def report(self) -> Report:
        """The costs and the error of one call, by layer. The times are for this machine, by a short measurement.

        Its last notes list every column, category and label that the interface shows to clients.
        """
        report = replace(self.summary, notes=(*self.summary.notes, *listing.shown_by(self.interface)))
        if not report.is_measured:
            is_large, is_long = self.config.log_n >= REFERENCE_LOG_N, report.seconds >= _LONG_SECONDS
            report = slowed(report, slowdown(open_device("cpu"), is_large, is_long))
        return report

    def new_client(self) -> Client:
        """A client with a fresh secret key."""
        return self.interface.new_client(allow_insecure=True)

    def server(
        self,
        evaluation_keys: EvaluationKeys,
        device: str | torch.device = "cpu",
        *,
        group: "ProcessGroup | None" = None,
        memory: float | None = None,
    ) -> Server:
        """A server for the client that these keys come from.

        With a `torch.distributed` process group, every rank makes the same calls, and they share the work.
        `memory` bounds the bytes that the server adds to its process, which has the keys already. Less costs time, and
        too little raises `DeviceError`.
        """
        if group is not None:
            from ringloom.circuit.ranks import DistributedServer

            return DistributedServer(self, evaluation_keys, device, group, memory)
        return Server(self, evaluation_keys, device, memory=memory)

    def simulate(self, *inputs: object, noise: bool = True, invalid: validity.Invalid = "raise") -> Any:
        """What encrypting, running and decrypting would give: the planned program in the clear, without keys.

        It takes all the inputs, public ones included. With `noise=False` only the approximations remain.
        It raises `DecryptionError` for the rows that `Client.decrypt` would refuse, or with `invalid="nan"` gives NaN
        for those, and for the rows that `Client.encrypt` would refuse.
        """
        admitted, refused = admit(self.interface, inputs, invalid)
        values, wrong = self._simulate([*admitted.values()], noise, check_range=True, invalid=invalid, refused=refused)
        return nest(self.interface.structure, map(results.as_given, self.interface.outputs, values, wrong))

    def check(self, *inputs: object) -> Check:
        """Compares the plan with the function on these inputs, layer by layer, and names the ranges that they overrun.

        A circuit that was loaded has the captured program in place of the function.
        """
        if self.reference is None and self.function is None:
            raise RingloomError(
                "This circuit was built without the tensor passes, so it has no source to compare with."
            )
        given = [*tensors.as_inputs(self.interface, inputs, check_range=False).values()]
        values = zip(self.interface.outputs, self._simulate(given, noisy=True, check_range=False)[0], strict=True)
        simulated = [torch.from_numpy(y) if spec.choice else results.as_given(spec, y) for spec, y in values]
        return compare(self.interface, self.reference, self.function, given, simulated, self.summary.allowed)

    def _simulate(
        self,
        inputs: list[Floats],
        noisy: bool,
        check_range: bool,
        invalid: validity.Invalid | None = None,
        refused: NDArray[np.bool_] | None = None,
    ) -> tuple[list[Floats], Sequence[validity.Flags | None]]:
        """The results in the user's units, and their rows that are to be NaN. Without `invalid`, none is screened."""
        interface, random = self.interface, np.random.default_rng(0)
        rows, calls = to_calls(interface, inputs, check_range)
        computed = self._run_clear(calls, noisy)
        shapes = [y.shape for y in (*interface.outputs, self.guard) if y]
        if [values.shape[1:] for values in computed] != shapes:
            raise FormatError("The circuit's plan does not fit its interface. Build it again.")
        found = []
        for spec, values in zip(interface.outputs, computed, strict=False):
            deviation = spec.flooding * joint_deviation(interface.parties)
            flooded = values + random.normal(0, deviation, values.shape) if noisy and deviation else values
            found.append(results.from_chunks(spec, flooded, rows))
        if invalid is None:
            return found, [None] * len(found)
        size = tensors.rows_of_chunk(interface)
        flags = [
            validity.out_of_bounds(y, y.layout.pack(x), size, self.guard is not None or interface.guarded)
            for y, x in zip(interface.outputs, computed, strict=False)
        ]
        if self.guard is not None:
            # With the greatest blur, so that no row passes here that `decrypt` might refuse.
            slots = self._wrapped(self.guard.pack(computed[-1])) + validity.evidence_blur(interface)
            evidence = validity.flagged(self.guard, slots, size, interface.parties)
            flags = [each | evidence for each in flags]
        return found, validity.screen(found, flags, [refused] * len(found), rows is not None, invalid)

    def _wrapped(self, evidence: Floats) -> Floats:
        """NaN in each ciphertext that passes its modulus, as its first coefficient is the mean of its slots."""
        depth = state_of(self.program.function().function_type.outputs.data[-1])["depth"]
        room = self.config.modulus(depth) / self.config.scale_at(depth) / 2
        return np.where(np.abs(evidence).mean(-1, keepdims=True) < room, evidence, np.nan)

    def _run_clear(self, calls: list[list[Tensor]], noisy: bool) -> list[Floats]:
        """Each result, with a leading axis of calls. A circuit from a file without a plan runs slot by slot."""
        if self.plan is not None:
            return [
                y.numpy() for y in self.plan.run([torch.stack(x) for x in zip(*calls, strict=True)], self.config, noisy)
            ]
        inputs, outputs = [x.layout for x in self.interface.inputs], [y.layout for y in self.interface.outputs]
        evaluator = ClearEvaluator(self.config, noisy=noisy)
        sums = self.guard and validity.partial_sums(self.guard, self.config.slots)
        simulator = SlotSimulator(self.compilation, evaluator, inputs, [*outputs, sums])
        found = [np.concatenate(each) for each in zip(*map(simulator, track(calls, "Simulating")), strict=True)]
        return [*found[:-1], found[-1].mean(-1)] if sums else found

    def __repr__(self) -> str:
        return f"Circuit({self.interface!r})"
