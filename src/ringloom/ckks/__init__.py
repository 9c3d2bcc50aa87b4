"""CKKS: parameters, state equations, keys, the engine, and the evaluators that compute, simulate and count."""

from ringloom.ckks.engine import CkksEngine
from ringloom.ckks.keys.evaluation import EvaluationKeys, KeyRequest, PublicKey
from ringloom.ckks.keys.secret import SecretKey
from ringloom.ckks.parameters.config import CkksConfig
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
