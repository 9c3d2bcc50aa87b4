"""How large a modulus each ring may have."""

from ringloom.support.errors import InputError, SecurityError

# The largest log2(Q·P) by log2(N), for a uniform ternary secret and σ = 3.2 (Bossuat et al., Security Guidelines for
# Implementing Homomorphic Encryption, 2024).
DENSE_LIMITS = {
    128: {10: 26, 11: 53, 12: 106, 13: 214, 14: 430, 15: 868, 16: 1747, 17: 3523},
    192: {11: 36, 12: 73, 13: 147, 14: 297, 15: 597, 16: 1199, 17: 2411},
    256: {11: 27, 12: 56, 13: 114, 14: 230, 15: 462, 16: 929, 17: 1866},
}
SPARSE_WEIGHT = 32
# The same for a secret of that weight. These are not from the guidelines: they lie a little under published lattice
# estimates, and 2^17 reuses the bound of 2^16.
SPARSE_LIMITS = {128: {15: 162, 16: 342, 17: 342}}
# That table decides which files open. It leaves no margin above N = 2^15, so a new key keeps to this in every ring.
# A derived chain needs at most 160: a q_0 of 53 bits, and special primes that pass it by less than 4 + 50.
SPARSE_KEY_BITS = 162


def modulus_limit(log_n: int, security: int | None, *, sparse: bool = False) -> float:
    """The largest log2(Q·P) that keeps `security` bits; no limit for `None`."""
    if security is None:
        return float("inf")
    if not isinstance(security, int) or security not in DENSE_LIMITS:
        raise InputError(f"security must be 128, 192, 256 or None, not {security!r}.")
    row = (SPARSE_LIMITS if sparse else DENSE_LIMITS).get(security, {})
    if log_n not in row:
        if sparse:
            raise SecurityError(
                f"Bootstrapping's sparse secret has no known bound at N = 2^{log_n} and {security}-bit security. "
                "Use log_n of 15 to 17 with security=128, or security=None for tests."
            )
        raise SecurityError(
            f"N = 2^{log_n} is too small for {security}-bit security. "
            f"Use log_n of at least {min(row)}, or security=None for tests."
        )
    return row[log_n]
