"""Microsoft SEAL, as the TenSEAL wheel ships it, and TenSEAL's own tensors for the CNN."""

import numpy as np
import tenseal
from tenseal import sealapi

from benchmarks.contenders import workloads
from benchmarks.contenders.workloads import FIRST_MODULUS_BITS, SCALE_BITS, Cnn, Figures
from benchmarks.timing import best_seconds

_ROTATE_BY_ONE = 3  # as a Galois element


def operations(log_n: int, depth: int) -> Figures:
    n, values = 1 << log_n, workloads.message(log_n)
    widths = [FIRST_MODULUS_BITS] + [SCALE_BITS] * depth + [FIRST_MODULUS_BITS]
    parameters = sealapi.EncryptionParameters(sealapi.SCHEME_TYPE.CKKS)
    parameters.set_poly_modulus_degree(n)
    parameters.set_coeff_modulus(sealapi.CoeffModulus.Create(n, widths))
    # SEAL would refuse N = 2^16, which its security table does not list.
    context = sealapi.SEALContext(parameters, True, sealapi.SEC_LEVEL_TYPE.NONE)
    keys = sealapi.KeyGenerator(context)
    relinearization_key, rotation_key = sealapi.RelinKeys(), sealapi.GaloisKeys()
    keys.create_relin_keys(relinearization_key)
    keys.create_galois_keys([_ROTATE_BY_ONE], rotation_key)
    encoder, evaluator = sealapi.CKKSEncoder(context), sealapi.Evaluator(context)
    encryptor, decryptor = sealapi.Encryptor(context, keys.secret_key()), sealapi.Decryptor(context, keys.secret_key())
    # SEAL writes into its last argument. One result is reused, so that no allocation is timed.
    as_list, encoded, x, result = values.tolist(), sealapi.Plaintext(), sealapi.Ciphertext(), sealapi.Ciphertext()

    def encrypt(into: sealapi.Ciphertext = result) -> None:
        encoder.encode(as_list, 2.0**SCALE_BITS, encoded)
        encryptor.encrypt_symmetric(encoded, into)

    def decrypt(_: None) -> list[float]:
        decrypted = sealapi.Plaintext()
        decryptor.decrypt(result, decrypted)
        return encoder.decode_double(decrypted)

    def square() -> None:
        evaluator.square(x, result)
        evaluator.relinearize_inplace(result, relinearization_key)
        evaluator.rescale_to_next_inplace(result)

    def multiply_plaintext() -> None:
        evaluator.multiply_plain(x, encoded, result)
        evaluator.rescale_to_next_inplace(result)

    encrypt(x)
    actions = {
        workloads.MULTIPLY: square,
        workloads.ROTATE: lambda: evaluator.rotate_vector(x, 1, rotation_key, result),
        workloads.MULTIPLY_PLAINTEXT: multiply_plaintext,
        workloads.ENCRYPT: encrypt,
    }
    return workloads.time_operations(values, decrypt, actions)


def cnn() -> Figures:
    """With the parameters of TenSEAL's MNIST tutorial. Their 26-bit scale gives errors of several percent."""
    model = Cnn.seeded()
    context = tenseal.context(tenseal.SCHEME_TYPE.CKKS, 8192, coeff_mod_bit_sizes=[31] + [26] * 6 + [31], n_threads=1)
    context.global_scale = 2.0**26
    context.generate_galois_keys()
    image, window_count = tenseal.im2col_encoding(context, model.images[0, 0].tolist(), 7, 7, 3)
    channels = list(zip(model.weights[0][:, 0].tolist(), model.biases[0].tolist(), strict=True))
    layers = [(w.T.tolist(), b.tolist()) for w, b in zip(model.weights[1:], model.biases[1:], strict=True)]

    def classify() -> tenseal.CKKSVector:
        x = tenseal.CKKSVector.pack_vectors([image.conv2d_im2col(w, window_count) + b for w, b in channels])
        for weight, bias in layers:
            x = x.square().mm(weight) + bias
        return x

    key_bytes = len(context.serialize(save_secret_key=False))
    return model.figure(best_seconds(classify), np.array(classify().decrypt()), key_bytes, tolerance=0.2)
