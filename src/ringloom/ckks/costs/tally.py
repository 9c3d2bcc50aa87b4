"""The work of the steps that CKKS operations consist of, in transforms, products and transfers of one limb."""

from ringloom.ckks.parameters.config import Switching

# The ring in which the cost model states its prices.
REFERENCE_LOG_N = 16
# The factor by which arithmetic slows when N doubles. It is well over two because limbs outgrow cache after cache.
_GROWTH = 2.8
# The share of an elementwise operation's limbs that come from memory. The operation before left the rest in cache.
_UNCACHED_SHARE = 0.3
# A plaintext's Fourier transform and rounding take as long as this many transforms of one limb.
_FOURIER_TRANSFORMS = 8


class Tally:
    """Adds up work in a ring of degree 2^`log_n`. `calls` are those into the kernels."""

    def __init__(self, log_n: int) -> None:
        self.log_n = log_n
        self.transforms = self.products = self.transfers = 0.0
        self.calls = 0

    @property
    def amounts(self) -> tuple[float, float, float, float]:
        """The transforms, products, transfers and calls that take as long in the reference ring."""
        doublings = self.log_n - REFERENCE_LOG_N
        arithmetic = _GROWTH**doublings
        return self.transforms * arithmetic, self.products * arithmetic, self.transfers * 2.0**doublings, self.calls

    def count_elementwise(self, limbs: int, transfers: float, products: float = 0) -> None:
        """One call, with so many transfers and products for each limb."""
        self.calls += 1
        self.transfers += limbs * transfers * _UNCACHED_SHARE
        self.products += limbs * products

    def count_encoding(self, limbs: float, share: float = 1.0) -> None:
        """Counts the encoding of plaintexts whose periods add up to a `share` of the slots."""
        self.calls += 2
        self.transforms += (_FOURIER_TRANSFORMS + limbs) * share

    def count_division(self, limbs: int, kept: int, polynomials: int) -> None:
        if limbs > kept:
            self.transforms += polynomials * limbs
            self.products += polynomials * (limbs - kept + 2) * kept
            self.transfers += polynomials * kept * _UNCACHED_SHARE

    def count_decomposition(self, switching: Switching, times: int = 1) -> None:
        wide = len(switching.basis)
        self.calls += times
        self.transforms += times * len(switching.digits) * wide
        self.products += times * sum((len(digit) + 1) * (wide - len(digit)) for digit in switching.digits)
        self.transfers += times * 3 * len(switching.modulus)

    def count_key_product(self, switching: Switching, times: int = 1) -> None:
        self.products += times * 2 * (len(switching.digits) + 1) * len(switching.basis)
        self.transfers += times * (2 * len(switching.digits) + 1) * len(switching.basis)

    def count_diagonals(self, limbs: int, products: float, readings: float) -> None:
        """So many products of a ciphertext with a plaintext, and readings of a plaintext that fills the ring."""
        self.products += 2 * products * limbs
        self.transfers += readings * limbs
