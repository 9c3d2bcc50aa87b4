"""OpenFHE, with three digits and manual rescaling. Its moduli are not held to a security table, which favours it."""

import time

import openfhe

from benchmarks.contenders import workloads
from benchmarks.contenders.workloads import BOOTSTRAP_LOG_N, FIRST_MODULUS_BITS, SCALE_BITS, Figures


class _Scheme:
    def __init__(self, log_n: int, depth: int, first_bits: int, scale_bits: int) -> None:
        parameters = openfhe.CCParamsCKKSRNS()
        parameters.SetSecurityLevel(openfhe.SecurityLevel.HEStd_NotSet)
        parameters.SetScalingTechnique(openfhe.ScalingTechnique.FIXEDMANUAL)
        parameters.SetNumLargeDigits(3)
        parameters.SetRingDim(1 << log_n)
        parameters.SetMultiplicativeDepth(depth)
        parameters.SetFirstModSize(first_bits)
        parameters.SetScalingModSize(scale_bits)
        self.context = openfhe.GenCryptoContext(parameters)
        features = openfhe.PKESchemeFeature
        for feature in (features.PKE, features.KEYSWITCH, features.LEVELEDSHE, features.ADVANCEDSHE, features.FHE):
            self.context.Enable(feature)
        self.secret = self.context.KeyGen().secretKey
        self.context.EvalMultKeyGen(self.secret)

    def encrypt(self, values: list[float], depth: int = 0) -> openfhe.Ciphertext:
        return self.context.Encrypt(self.secret, self.context.MakeCKKSPackedPlaintext(values, 1, depth))

    def decrypt(self, x: openfhe.Ciphertext) -> list[float]:
        return self.context.Decrypt(x, self.secret).GetRealPackedValue()


def operations(log_n: int, depth: int) -> Figures:
    scheme, values = _Scheme(log_n, depth, FIRST_MODULUS_BITS, SCALE_BITS), workloads.message(log_n)
    context, as_list = scheme.context, values.tolist()
    context.EvalRotateKeyGen(scheme.secret, [1])
    x, encoded = scheme.encrypt(as_list), context.MakeCKKSPackedPlaintext(as_list)
    actions = {
        workloads.MULTIPLY: lambda: context.Rescale(context.EvalSquare(x)),
        workloads.ROTATE: lambda: context.EvalRotate(x, 1),
        workloads.MULTIPLY_PLAINTEXT: lambda: context.Rescale(context.EvalMult(x, encoded)),
        workloads.ENCRYPT: lambda: scheme.encrypt(as_list),
    }
    return workloads.time_operations(values, scheme.decrypt, actions)


def bootstrap() -> Figures:
    """A dense secret, a 59-bit scale and three levels for each transform, as OpenFHE's examples have them."""
    depth, values = 21, workloads.message(BOOTSTRAP_LOG_N)
    scheme = _Scheme(BOOTSTRAP_LOG_N, depth, first_bits=60, scale_bits=59)
    scheme.context.EvalBootstrapSetup([3, 3], [0, 0], len(values))
    scheme.context.EvalBootstrapKeyGen(scheme.secret, len(values))
    spent = scheme.encrypt(values.tolist(), depth - 1)
    started = time.perf_counter()
    fresh = scheme.context.EvalBootstrap(spent)
    seconds = time.perf_counter() - started
    return {"bootstrap": workloads.bootstrap_figure(seconds, values, scheme.decrypt(fresh), depth - fresh.GetLevel())}
