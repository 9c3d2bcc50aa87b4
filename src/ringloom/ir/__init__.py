"""The intermediate representation: programs, role types, operations and their analyses."""

from ringloom.ir.analysis.dataflow import BackwardAnalysis, ForwardAnalysis
from ringloom.ir.analysis.requirements import analyze_requirements
from ringloom.ir.attributes import get_attribute, set_attribute
from ringloom.ir.builder import Builder
from ringloom.ir.catalog import create_ir_context, operation_catalog
from ringloom.ir.operations import Effect, OperationSpec, define_operation, operation_name
from ringloom.ir.program import Program
from ringloom.ir.types import (
    EncryptedType,
    MaterialType,
    MessageType,
    PlaintextType,
    ResourceType,
    state_of,
    value_role,
)

__all__ = [
    "BackwardAnalysis",
    "Builder",
    "Effect",
    "EncryptedType",
    "ForwardAnalysis",
    "MaterialType",
    "MessageType",
    "OperationSpec",
    "PlaintextType",
    "Program",
    "ResourceType",
    "analyze_requirements",
    "create_ir_context",
    "define_operation",
    "get_attribute",
    "operation_catalog",
    "operation_name",
    "set_attribute",
    "state_of",
    "value_role",
]
