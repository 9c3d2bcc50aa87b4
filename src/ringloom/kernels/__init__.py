"""A small language of limb expressions, and the devices that turn it into machine code. It knows no cryptography."""

from ringloom.kernels.device import Device, LinkedPlan, open_device
from ringloom.kernels.plan import Launch, Plan, PlanWork, Store, make_plan

__all__ = ["Device", "Launch", "LinkedPlan", "Plan", "PlanWork", "Store", "make_plan", "open_device"]
