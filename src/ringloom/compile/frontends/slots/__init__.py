"""Captures a function on vectors of slots, with `torch.fx`.

Each encrypted value is one ciphertext. What a call gives for each kind of input:

- `encrypted(level=0, scale=None, slots="full", batch_mode="none")`: a ciphertext at that depth and scale, or a tensor
  to encrypt with the workspace's `public_key`. `slots` is the length of the last axis; `batch_mode="any"` allows
  leading axes.
- `message()`: a public tensor or number. As an operand, a last axis of one fills the slots, and zeros follow any other.
- `plaintext()`: a `Plaintext`. A product with one of scale 1 is not rescaled.
- `static(value)`: nothing: the scalar is fixed at capture, so Python may branch and loop on it.

What a capture does:

- `+`, `-`, `*`, negation, division by a public value, whole powers and `roll` become `semantic` operations. Any other
  call stays a `torch.call`. Tensors and arrays that the function reads become materials, uncopied.
- `CaptureError` refuses what would differ from PyTorch: a branch on an argument, random numbers, `a += b` where `a` is
  read again under another name, and an input with `slots=1` beside a longer tensor.
- A roll wraps at the input's `slots`. Short of the full ciphertext, that takes two rotations and one level. Without
  `dims=-1`, a message that reaches the roll may not have leading axes, and one that does is refused.
- The module records `ringloom.frontend`, `program_name`, `input_names`, `input_specs` and `output_structure`, which
  restores nested tuples, lists and mappings. Once a pass changes the number of arguments or results, the function's own
  list holds. An argument that a pass moves keeps its name, by its name hint.
"""
