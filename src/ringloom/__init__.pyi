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
from .errors import CaptureError as CaptureError
from .errors import DecryptionError as DecryptionError
from .errors import DeviceError as DeviceError
from .errors import FormatError as FormatError
from .errors import InputError as InputError
from .errors import KeyMismatchError as KeyMismatchError
from .errors import MissingKeyError as MissingKeyError
from .errors import PlanningError as PlanningError
from .errors import RingloomError as RingloomError
from .errors import SecurityError as SecurityError
from .errors import ServiceError as ServiceError
from .errors import StateError as StateError
from .files import from_bytes as from_bytes
from .files import load as load

__version__: str
