"""CKKS: parameters, state equations, keys, the engine, and the evaluators that compute, simulate and count."""

from ringloom.ckks.config import CkksConfig
from ringloom.ckks.engine import CkksEngine
from ringloom.ckks.keys import EvaluationKeys, KeyRequest, PublicKey
from ringloom.ckks.secret import SecretKey
from ringloom.ckks.state import State
from ringloom.ckks.values import Ciphertext, Plaintext

__all__ = [
    "Ciphertext",
    "CkksConfig",
    "CkksEngine",
    "EvaluationKeys",
    "KeyRequest",
    "Plaintext",
    "PublicKey",
    "SecretKey",
    "State",
]
