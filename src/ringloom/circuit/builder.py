"""`build`: from a PyTorch function to a circuit."""

from collections.abc import Iterable, Mapping
from typing import Any

from ringloom.circuit.circuit import Circuit
from ringloom.ckks import CkksConfig
from ringloom.ckks.costs.model import CostModel
from ringloom.client.interface import Interface
from ringloom.compile.frontends.foreign import naming_estimator
from ringloom.compile.model import capture_model, check_type
from ringloom.compile.pipelines.circuit import default_circuit_pipeline
from ringloom.pipeline import Pipeline
from ringloom.support.progress import progress


def build(
    function: object,
    example: object = (),
    *,
    kwargs: Mapping[str, object] | None = None,
    calibration: object = None,
    ranges: object = None,
    tolerance: float = 1e-3,
    atol: object = None,
    security: int | None = 128,
    public: Iterable[int | str] = (),
    interface: Interface | None = None,
    feedback: Mapping[Any, Any] | None = None,
    steps: int | None = None,
    shareable: bool = False,
    config: CkksConfig | None = None,
    pipeline: Pipeline | None = None,
    costs: CostModel | None = None,
    guard: bool = True,
    parties: int | None = None,
) -> Circuit:
    """Compiles a model to a circuit that runs on encrypted inputs. The model is left untouched.

    Args:
        function: A module, a function in PyTorch or NumPy, an `ExportedProgram`, an ONNX model or its path, a fitted
            estimator or `Booster` or one of its methods, or the path of a model that XGBoost, LightGBM or CatBoost
            saved. The tensors that it holds or closes over are the server's weights.
        example: A tensor or a tuple of them, or a table. It fixes shapes and dtypes. The position of an input is
            its number among the flattened tensors, from 0.
        kwargs: Keyword arguments, such as a tokenizer's output. Its tensors are inputs with names, which serve
            wherever a position does; they count after those of `example`. Its other values are fixed.
        calibration: Typical inputs: an iterable of things like `example` or `kwargs`, a `DataLoader`, or one
            tensor or mapping with many rows.
        ranges: `(low, high)` for every input, or `{position: (low, high)}`. Alone, it gives proven bounds; with
            `calibration` it only sets what `encrypt` accepts. Give `calibration`, `ranges` or both.
        tolerance: The largest error in each result, as a share of that result's largest magnitude. Integers are exact.
        atol: An absolute bound in place of `tolerance`: a number, a tensor, or `{position: ...}`.
        security: 128, 192 or 256. `None` allows toy rings for tests.
        public: The positions of the inputs that the server supplies in the clear.
        interface: The interface of an earlier circuit, whose keys and encrypted inputs are to stay valid.
        feedback: `{output position: input position}`: the server accepts that output as that input.
        steps: How many times in a row an output may be fed back.
        shareable: Plans for noise flooding, so that decrypted results may be shown to the server.
        config: Parameters of your own. They bring their own security level.
        pipeline: Passes of your own, in place of `ringloom.compile.default_circuit_pipeline()`.
        costs: A machine to plan for, from `ringloom.compile.CostModel.measure()`. The default is a fixed one.
        guard: Results carry an encrypted check that no fitted range was left and no comparison was undecided, which
            `decrypt` reads.
        parties: The number of parties, from 2 to 32, that hold the secret together. Only all of them can decrypt.
            Each starts from `interface.new_party`. The circuit is then shareable, and can have no bootstrap or guard.

    Raises:
        CaptureError: The function uses something that cannot run under encryption.
        PlanningError: No plan meets the tolerance, the parameters or the interface; or a step departs from the
            function.
        DeviceError: The build needs more memory than is available.
    """
    check_type("pipeline", pipeline, Pipeline)
    pipeline = pipeline or default_circuit_pipeline()
    with progress("Building", len(pipeline.passes) + 2) as advance, naming_estimator(function):
        compilation = capture_model(
            function,
            example,
            kwargs=kwargs,
            calibration=calibration,
            ranges=ranges,
            tolerance=tolerance,
            atol=atol,
            security=security,
            public=public,
            interface=interface,
            feedback=feedback,
            steps=steps,
            shareable=shareable,
            config=config,
            costs=costs,
            guard=guard,
            parties=parties,
        )
        advance()
        return Circuit.from_compilation(pipeline.run(compilation, observer=lambda _: advance()))
