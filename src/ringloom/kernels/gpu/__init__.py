"""Plans as Triton kernels: `fusion` groups steps, `render` writes them, `linker` orders them, `runtime` launches.

An NTT of up to 2^11 words is one pass, and a longer one two. A program holds 2^11 words, and each of its threads runs
three butterfly layers in registers between exchanges.

What `tests/kernels/gpu` checks without a GPU:

- Every kind of kernel equals Python's integers, and the CPU bit for bit. In the interpreter. NTTs up to N = 2^17 and a
  key switch run in a GPU's own tiles, and the rest in larger ones.
- The engine, a bootstrap, a linked program and a small CNN equal the CPU bit for bit. In the interpreter, on toy rings.
- At N = 2^16, the kernels of a key switch, of the longest sums and of a whole bootstrap spill no register. Compiled for
  sm_80 and sm_90, and read with `cuobjdump`.
- A merged program follows new arguments. In the interpreter.
- Launching a compiled kernel, capturing a graph, and NCCL. **Not run.** The order of the capture calls is checked
  against a stand-in.

Each test in the interpreter has a twin that takes a real GPU, and skips where there is none. With `TRITON_INTERPRET=1`,
the name `"cuda"` stands for the interpreter, and a warning says so. It is far slower than the CPU path, and only for
tests.
"""
