"""`compile`: a function that specialises itself, and reuses its executables.

`fc.compile(function, *, inputs=None, pipeline=None, backend=None, tiered=False)` also works as a decorator. With
`inputs` it captures tensor arithmetic as `fc.capture` does, and takes its keys from the pipeline. It also accepts a
`Program` or a `Compilation`. `pipeline` may be a function of the `CallSignature`, whose `arguments` have a `name`,
`role`, `shape`, `dtype`, `depth`, `scale`, `components` and static `value`.

Code is kept for the 32 signatures used last. It is also tied to the variables, containers and objects that the function
could read. Of a library's object, only the attributes that your code names count, so pass the values of a data frame as
an argument. A call that finds one of them changed gets new code, so pass a number that changes often as a tensor.

With `tiered=True`, a signature starts unfused, and its fusible operations are timed. It is optimised once 30% of their
time so far exceeds the expected compile time, and returns to the baseline if it then proves slower. A loop is judged in
the same way by its remaining rounds, and moves to an optimised body between two of them.

`stats` has:

- `calls`, `tiers`: all calls, and those that ran as `"baseline"` and as `"optimized"`.
- `specializations`, `guard_failures`, `loop_transfers`: captures, calls that no code fitted, and loops optimised while
  they ran.
- `compile_seconds`: capture, passes, linking, and what first calls took beyond warm ones.
- `break_even`: ⌊compile time / saving⌋ + 1 calls. It is `None` until both tiers are measured, or if nothing is saved.
"""
