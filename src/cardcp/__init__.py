"""Predictions that say how sure they are: CARD diffusion models and conformal calibration."""

__version__ = "0.1.0"
