"""Runs the model folder's script, which may add its own handlers and middleware."""

import asyncio
import os

from fastapi import FastAPI
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.platforms.sagemaker import settings, standards


def load_script(app: FastAPI, cfg: Config) -> None:
    os.environ["SAGEMAKER_MODEL_PATH"] = str(settings.script_folder(cfg, os.environ))
    standards.bootstrap(app)
    if app.user_middleware:
        app.user_middleware.append(Middleware(_sending_from_tasks))
        app.middleware_stack = app.build_middleware_stack()


def _sending_from_tasks(app: ASGIApp) -> ASGIApp:
    """Makes every `send` yield to the event loop first.

    The script's middleware needs this, because it fails if the gateway writes tokens from outside a task.
    """

    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_later(message: Message) -> None:
            await asyncio.sleep(0)
            await send(message)

        await app(scope, receive, send_later)

    return wrapped
