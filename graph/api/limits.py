"""Deadlines, and refusals under overload."""

from fastapi import FastAPI


def install(app: FastAPI) -> None:
    pass
