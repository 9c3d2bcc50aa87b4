"""A small language of limb expressions, and the devices that turn it into machine code. It knows no cryptography.

An operation is a Python function over the `RnsEvaluator` protocol. A `Runner` calls it once for each signature of
arguments, on an evaluator that only builds expressions, and replays the resulting plan on later calls.

- Expressions (`rns/expressions.py`, `kernels/language.py`). Each polynomial becomes an expression for one limb. A value
  is stored only where limbs must meet, as in a basis conversion.
- Plan (`kernels/plan.py`). Stores that share work form one launch, and launches form phases. Temporaries get places in
  one arena, by linear scan.
- Selection (`kernels/selection.py`). A launch becomes four kinds of step: a sum of about 16 products with one
  reduction, a transform, a rounded quotient, and a draw from AES. An automorphism folds into a load.
- Rendering (`kernels/cpu/`, `kernels/gpu/`). Each distinct step becomes LLVM IR or Triton. Primes are run-time
  arguments, so a few dozen functions serve a whole model.
- Running (`kernels/cpu/driver.py`). One native call runs the plan, without the GIL. Threads take limbs, or entries of a
  batch.

The steps of a launch run on one limb at a time, tile by tile, so a basis conversion, its transform and the key product
meet in cache. Buffers come from a pool with huge pages, which leaves at most a quarter of the memory idle.

The methods are those of Harvey 2014 (lazy butterflies), Longa and Naehrig 2016 (the merged twist), Pease 1968
(butterflies after perfect shuffles), Montgomery 1985, Sterbenz 1974 (exact differences), Garner 1959 (mixed radix),
Halevi, Polyakov and Shoup 2019 (exact basis conversion), and Han and Ki 2020 (hybrid key switching).
"""

from ringloom.kernels.device import Device, LinkedPlan, open_device
from ringloom.kernels.plan import Launch, Plan, PlanWork, Store, make_plan
