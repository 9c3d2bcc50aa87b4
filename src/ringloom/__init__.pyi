"""The public names. Type checkers and editors read this file, and so does `__init__.py`."""

from .circuit.builder import build as build
from .circuit.circuit import Circuit as Circuit
from .circuit.report import Report as Report
from .circuit.server import Server as Server
from .ckks import Ciphertext as Ciphertext
from .ckks import CkksConfig as CkksConfig
from .ckks import CkksEngine as CkksEngine
from .ckks import EvaluationKeys as EvaluationKeys
from .ckks import Plaintext as Plaintext
from .ckks import PublicKey as PublicKey
from .ckks import SecretKey as SecretKey
from .client.client import Client as Client
from .client.client import Encryptor as Encryptor
from .client.connection.connection import connect as connect
from .client.encrypted import EncryptedTensor as EncryptedTensor
from .client.interface import Interface as Interface
from .client.parties.group import Group as Group
from .compile.frontends.model.loops import repeat as repeat
from .files import from_bytes as from_bytes
from .files import load as load
from .support.errors import CaptureError as CaptureError
from .support.errors import DecryptionError as DecryptionError
from .support.errors import DeviceError as DeviceError
from .support.errors import FormatError as FormatError
from .support.errors import InputError as InputError
from .support.errors import KeyMismatchError as KeyMismatchError
from .support.errors import MissingKeyError as MissingKeyError
from .support.errors import PlanningError as PlanningError
from .support.errors import RingloomError as RingloomError
from .support.errors import SecurityError as SecurityError
from .support.errors import ServiceError as ServiceError
from .support.errors import StateError as StateError

__version__: str
