"""The public names. Type checkers and editors read this file, and so does `__init__.py`."""

from ringloom.circuit.builder import build as build
from ringloom.circuit.circuit import Circuit as Circuit
from ringloom.circuit.report import Report as Report
from ringloom.circuit.server import Server as Server
from ringloom.ckks import Ciphertext as Ciphertext
from ringloom.ckks import CkksConfig as CkksConfig
from ringloom.ckks import CkksEngine as CkksEngine
from ringloom.ckks import EvaluationKeys as EvaluationKeys
from ringloom.ckks import Plaintext as Plaintext
from ringloom.ckks import PublicKey as PublicKey
from ringloom.ckks import SecretKey as SecretKey
from ringloom.client.client import Client as Client
from ringloom.client.client import Encryptor as Encryptor
from ringloom.client.connection.connection import connect as connect
from ringloom.client.encrypted import EncryptedTensor as EncryptedTensor
from ringloom.client.interface import Interface as Interface
from ringloom.client.parties.group import Group as Group
from ringloom.compile.frontends.model.loops import repeat as repeat
from ringloom.errors import CaptureError as CaptureError
from ringloom.errors import DecryptionError as DecryptionError
from ringloom.errors import DeviceError as DeviceError
from ringloom.errors import FormatError as FormatError
from ringloom.errors import InputError as InputError
from ringloom.errors import KeyMismatchError as KeyMismatchError
from ringloom.errors import MissingKeyError as MissingKeyError
from ringloom.errors import PlanningError as PlanningError
from ringloom.errors import RingloomError as RingloomError
from ringloom.errors import SecurityError as SecurityError
from ringloom.errors import ServiceError as ServiceError
from ringloom.errors import StateError as StateError
from ringloom.files import from_bytes as from_bytes
from ringloom.files import load as load

__version__: str
