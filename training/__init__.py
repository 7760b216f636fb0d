"""Trains and judges the demo model. Not part of the installed package."""
