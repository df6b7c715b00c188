"""The routes that are forwarded to an external engine."""

from fastapi import FastAPI

from fastdeploy_dp.gateway.gateway import Gateway


def add_relay_routes(app: FastAPI, gateway: Gateway) -> None:
    raise NotImplementedError
