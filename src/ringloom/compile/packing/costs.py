"""What packing weighs besides the `Ratios` of the cost model, in units of one rotation.

Packing runs before depths and primes are known. These weights stand for what it cannot count then, and for what
costs memory or bandwidth and not time. They are judgements, and no measurement gives them.
"""

# A map that takes a level adds a prime to every operation before it: about 8 rotations' time in a small network.
LEVEL = 8.0
# That level also brings the next bootstrap of each ciphertext nearer.
LEVEL_PER_CIPHERTEXT = 2.0
# Keeping a diagonal that fills the ring in memory weighs as much as encoding and reading it.
KEEPING_A_DIAGONAL = 0.125
# A key is made and sent once, for many calls.
KEY = 0.3
# Using the imaginary parts takes a key, and doubles the noise of a map's rescale.
PAIRING = 3.0
# An input is encrypted and sent with all its primes, and a result with the few that remain.
INPUT = 1.5
RESULT = 0.5
# Of an input in many ciphertexts, each takes as long to send at 1 Gbit/s as this many rotations at its few levels.
UPLOAD = 8.0
# A rotation for which the interface has no key. It outweighs any plan that can run.
PROHIBITIVE = 1e6
# Listing one entry of a map at compile time. It only decides between routes that run equally fast.
ENTRY = 1e-7
# A shorter period bootstraps faster. So each bit of the period adds this share to the cost of a polynomial.
PERIOD_BIT = 0.06
