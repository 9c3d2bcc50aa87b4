"""Passes that decide which operations run jointly."""

from ringloom.compile.passes.fusion.form_regions import FormFusionRegionsPass

__all__ = ["FormFusionRegionsPass"]
