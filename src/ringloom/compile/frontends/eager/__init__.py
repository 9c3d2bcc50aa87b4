"""Symbolic execution of functions that call the engine.

`fc.capture_eager(function, *arguments)` runs the function once on symbolic values. It gets a private copy of its
globals, its closure, and the containers and objects of your own that they lead to, with a stand-in for each engine.
What each thing in the function becomes:

- A ciphertext, plaintext, tensor or array among the arguments, at any nesting: an argument, with its own state or
  shape. The executable takes them nested as captured, or flat.
- `EvaluationKeys` among the arguments, for a `CkksEngine(config, keys)` that the function makes: a material for each
  key used. A compiled function specialises on each set of keys.
- Any other argument: fixed, so Python may branch and loop on it. A call leaves it out, or gives the same.
- A tensor, plaintext or ciphertext that it refers to: a material, uncopied.
- Work on tensors; encoding: `torch.call`; `ckks.encode`.
- A compiled function: its source, inlined.
- `rl.repeat` on ciphertexts whose states return: `scf.for`. Any other loop is unrolled.
- Branching on encrypted data or on a tensor argument; encryption, decryption and key generation; random numbers; a
  change to anything outside the function, an iterator included; an engine with overridden methods: `CaptureError`, with
  the line.

The diagonals of `linear_transform` and the real coefficients of `polynomial` are read at capture, so they cannot be
tensor arguments. Whatever else the function learns, such as a `batch_shape`, the time or a file's contents, is fixed at
capture.
"""
