"""From a compilation to an executable.

`backend.link(compilation, pipeline=None)` runs `backend.linking_pipeline()`, or yours:

- `resolve-implementations`: `workspace[ProgramDispatchTable]`, or `ProgramNotReadyError` with every operation that
  cannot run.
- `check-materials`: lists the unbound symbols, as `MissingKeyError` if all are keys. A key's symbol is bound to
  `EvaluationKeys` that hold it, by default `workspace["evaluation_keys"]`.
- `build-executable`: `workspace[ProgramExecutable]`. It needs the table of this same program.

An executable checks the role, depth, scale, parameters and secret of each argument. Any thread may call it, and Ctrl-C
stops it between two native calls. `scf.for`, `scf.if`, `scf.while` and `func.call` link like any other operation.

How it uses memory:

- A value returns to the buffer pool at its last use, and a region's temporaries share an arena by linear scan. A warm
  call needs new memory only for the results that you keep.
- Whatever depends on materials alone is computed on first use, once for all the executables of a compilation, and so
  for all the servers of a circuit. Changing a bound tensor in place computes it again, unless the change bypasses
  PyTorch's version counter, as one through `.data`, NumPy or inference mode does.
- `OperationBackend(cache_bytes=...)` bounds those values and the uniform halves of keys. What does not fit is made on
  each use. By default they are admitted until the process holds three quarters of the memory that it can have.
"""
