"""Runs PyTorch's own samples of an operator through ringloom. As a script, it prints the lines of operators.txt."""

import itertools
import math
import sys
import warnings
from contextlib import contextmanager
from functools import cache

import torch
from torch.utils import _pytree as pytree

import ringloom as rl
from ringloom.compile.analysis.evaluate import Evaluator
from ringloom.compile.frontends.model.capture import capture_circuit
from ringloom.compile.tensor import records
from ringloom.compile.tensor.emitter import formula_of
from ringloom.compile.tensor.signature import Signature
from ringloom.ir.dialects.tensor import FunctionOp

# How many samples of each dtype are captured and evaluated in the clear. The most typical one is also built.
SAMPLES = {torch.float32: 6, torch.int64: 2, torch.uint8: 1, torch.bool: 1}
# Elements in a tensor.
LARGEST, TYPICAL = 700, 20
TOLERANCE = 1e-2
# Their results are uninitialised memory.
UNDEFINED = {"empty_like", "new_empty", "new_empty_strided"}


@cache
def operators():
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    return {op.full_name: op for op in op_db}


def verdict(name):
    """Whether the operator "works" on all samples in float32, works "partly", is "refused", or is "untried".

    A wrong result, or an error that is no refusal, is raised.
    """
    op, outcomes, captured = operators()[name], {}, []
    with warnings.catch_warnings(action="ignore"):
        for dtype, count in SAMPLES.items():
            for function, inputs in _cases(op, dtype, count):
                with _noting(function):
                    outcomes.setdefault(dtype, []).append(works := _captures(function, inputs))
                    if dtype == torch.float32 and len(outcomes[dtype]) == 1:
                        _captures(lambda x, *rest, f=function: [x, *f(*rest)], (torch.ones(1), *inputs), public=True)
                captured += [(function, inputs)] * works
        if not captured:
            return "refused" if outcomes else "untried"
        function, inputs = min(captured, key=_distance_from_typical)
        with _noting(function):
            if _builds(function, inputs):
                return "works" if all(next(iter(outcomes.values()))) else "partly"
            # The samples of a division span its pole.
            tame = tuple(0.5 + x.sigmoid() / 2 if x.is_floating_point() else x for x in inputs)
            return "partly" if _expected(function, tame) and _builds(function, tame) else "refused"


def _distance_from_typical(case):
    first = case[1][0]
    return first.dtype != torch.float32, abs(math.log(first.numel() / TYPICAL))


@contextmanager
def _noting(function):
    try:
        yield
    except Exception as error:
        error.add_note(function.sample)
        raise


def _cases(op, dtype, count):
    """Functions and their inputs. In turn, all tensors of the dtype are encrypted, the first one, and the last one."""
    if dtype not in op.supported_dtypes("cpu") or op.name in UNDEFINED:
        return
    torch.manual_seed(0)
    usable = []
    for sample in itertools.islice(op.sample_inputs("cpu", dtype), 200):
        leaves = pytree.tree_leaves((sample.input, sample.args, sample.kwargs))
        tensors = [leaf for leaf in leaves if torch.is_tensor(leaf)]
        if tensors and all(0 < x.numel() <= LARGEST and x.layout == torch.strided for x in tensors):
            usable.append(sample)
    usable.reverse()
    choices = itertools.cycle([slice(None), slice(1), slice(-1, None)])
    for sample, chosen in zip(usable[:: -(-len(usable) // count) or 1], choices, strict=False):
        function, inputs = _case(op, sample, dtype, chosen)
        if inputs and all(x.isfinite().all() for x in inputs) and _expected(function, inputs):
            yield function, inputs


def _case(op, sample, dtype, chosen):
    leaves, nesting = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [place for place, leaf in enumerate(leaves) if torch.is_tensor(leaf) and leaf.dtype == dtype]
    places = places[chosen]

    def function(*inputs):
        given = dict(zip(places, inputs, strict=True))
        first, args, kwargs = pytree.tree_unflatten([given.get(*pair) for pair in enumerate(leaves)], nesting)
        results = [y for y in pytree.tree_leaves(op(first, *args, **kwargs)) if y is not None]
        return [torch.view_as_real(y.resolve_conj()) if torch.is_tensor(y) and y.is_complex() else y for y in results]

    function.sample = f"{sample.summary()}, {dtype}, with the leaves {places} encrypted"
    return function, tuple(leaves[place].detach().clone(memory_format=torch.contiguous_format) for place in places)


def _expected(function, inputs):
    """PyTorch's results, unless it fails or one is empty or not finite."""
    try:
        results = function(*(x.clone() for x in inputs))
    except Exception:
        return None
    dense = [y.to_dense() if torch.is_tensor(y) else y for y in results]
    return dense if all(y.numel() and y.isfinite().all() for y in dense if torch.is_tensor(y)) else None


def _calibration(function, inputs):
    """Neighbours of the sample, which is not among them unless it has only integers."""
    generator = torch.Generator().manual_seed(0)

    def near(x):
        return x * (0.9 + 0.2 * torch.rand(x.shape, generator=generator)) if x.is_floating_point() else x

    drawn = (tuple(map(near, inputs)) for _ in range(64))
    return list(itertools.islice((each for each in drawn if _expected(function, each)), 12))


def _captures(function, inputs, public=False):
    """Whether the call is accepted. If so, the captured program gives PyTorch's results in the clear."""
    try:
        captured = capture_circuit(
            function, inputs, calibration=[inputs], public=range(1, len(inputs)) if public else ()
        )
    except rl.CaptureError:
        return False
    exact = Evaluator(captured.program, captured.material_bindings).run([x.double()[None] for x in inputs])
    expected = _expected(function, inputs)
    results, specs = [y[0] for y in exact], records.read(captured, Signature).results
    for at in (at for at, spec in enumerate(specs) if spec.choice):
        # PyTorch's index is marked. Others are too only for a tie, which random floats do not have.
        assert (results[at].gather(-1, expected[at].long()[..., None]) > 0.5).all()
        has_ties = any(x.unique().numel() < x.numel() for x in inputs)
        results[at] = expected[at] if has_ties else results[at].argmax(-1)
    _compare(results, expected, [expected], 1e-4)
    return True


def _builds(function, inputs):
    calibration = _calibration(function, inputs) or [inputs]
    try:
        circuit = rl.build(function, inputs, calibration=calibration, tolerance=TOLERANCE, security=None)
    except rl.PlanningError as error:
        assert "depart" not in str(error), error
        return False
    try:
        results = circuit.simulate(*inputs)
    except rl.DecryptionError:
        return False
    seen = [_expected(function, each) for each in (inputs, *calibration)]
    assert [y.dtype for y in results] == [y.dtype for y in seen[0]]
    for at in (at for at, spec in enumerate(circuit.interface.outputs) if spec.choice):
        # Close values may swap places, and the samples have few of those.
        has_ties = any(x.unique().numel() < x.numel() for x in inputs)
        assert has_ties or (results[at] != seen[0][at]).double().mean() <= 0.1
        results[at] = seen[0][at]
    if _has_jump(function, inputs):
        results = _outside_gaps(function, inputs, results)
    _compare(results, seen[0], seen, TOLERANCE)
    return True


def _has_jump(function, inputs):
    ops = capture_circuit(function, inputs, calibration=[inputs]).program.walk()
    return any(step.name == "step" for op in ops if isinstance(op, FunctionOp) for step in formula_of(op).steps)


def _outside_gaps(function, inputs, results):
    """A comparison is undecided within its gap, so an element that a nudge of the first input flips counts as right."""
    (first, *others), expected = inputs, _expected(function, inputs)
    for step in (-2 * TOLERANCE, 2 * TOLERANCE) if first.is_floating_point() else ():
        shift = step * first.abs().max()
        nudged = _expected(function, (first + shift, *others)) or expected
        flips = [(a.double() - b.double()).abs() > 2 * shift.abs() for a, b in zip(expected, nudged, strict=True)]
        results = [torch.where(*parts) for parts in zip(flips, expected, results, strict=True)]
    return results


def _compare(results, expected, seen, tolerance):
    for position, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        assert result.shape == wanted.shape
        size = max(1.0, *(each[position].double().abs().max().item() for each in seen))
        share = max(tolerance, torch.finfo(wanted.dtype).eps) if wanted.is_floating_point() else tolerance
        error = (result.double() - wanted.double()).abs().max().item()
        assert error <= share * size, f"result {position} is off by {error:.3g}, and {share * size:.3g} is allowed"


if __name__ == "__main__":
    for name in sys.argv[1:] or sorted(operators()):
        print(name, verdict(name), flush=True)
