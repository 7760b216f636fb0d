"""Request ids and `/metrics`."""

from fastapi import FastAPI


def install(app: FastAPI) -> None:
    pass
