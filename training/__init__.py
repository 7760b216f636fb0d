"""Trains and evaluates the demo model. Not part of the installed package."""
