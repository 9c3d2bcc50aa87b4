"""What packing weighs, in units of one rotation. It runs before depths and primes are known, so these are ratios."""

import math

ROTATION = 1.0
# A hoisted rotation shares the decomposition of its input with the others.
DECOMPOSITION = 0.5
BABY_STEP = 0.35
ADDITION = 0.02
PLAINTEXT_PRODUCT = 0.02
# Encoding, keeping and reading a diagonal that fills the ring. One that repeats costs its share.
DIAGONAL = 0.25
RESCALE = 0.25
MULTIPLICATION = 1.2
# One more level makes everything before it larger, or brings the next bootstrap of each ciphertext nearer.
LEVEL = 8.0
LEVEL_PER_CIPHERTEXT = 2.0
# Keys and ciphertexts cost their generation and transfer.
KEY = 0.3
INPUT = 1.5
RESULT = 0.5
# A rotation for which the interface has no key, and a map that cannot be done.
PROHIBITIVE = 1e6
# Listing an entry at compile time.
ENTRY = 1e-7
# For each bit of the period, the share that a polynomial's cost grows by: what repeats bootstraps sooner.
PERIOD_BIT = 0.06


def polynomial(degree: int) -> float:
    return MULTIPLICATION * (math.sqrt(2 * degree) + math.log2(max(degree, 1)))
