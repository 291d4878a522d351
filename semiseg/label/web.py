"""The web application: the allowed endpoints, an origin check, and input errors as HTTP 400 responses."""

from collections.abc import AsyncIterator, Awaitable, Callable, MutableMapping
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI
from monailabel.interfaces.exception import MONAILabelException
from monailabel.interfaces.utils.app import app_instance
from monailabel.utils.async_tasks.task import AsyncTask
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse

from common.base.errors import InputError
from semiseg.label.endpoints import router
from semiseg.label.origins import get_rejection_reason

Message = MutableMapping[str, Any]
Send = Callable[[Message], Awaitable[None]]


@asynccontextmanager
async def _run_label_app(application: FastAPI) -> AsyncIterator[None]:
    label_app = app_instance()
    label_app.server_mode(True)
    label_app.on_init_complete()
    yield
    AsyncTask.stop("train")


def _create_error_response(request: object, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": getattr(error, "msg", str(error))}, status_code=400)


app = FastAPI(openapi_url=None, lifespan=_run_label_app)
app.include_router(router)
app.add_exception_handler(InputError, _create_error_response)
app.add_exception_handler(MONAILabelException, _create_error_response)


class OriginCheckMiddleware:
    """An ASGI wrapper around the application, which listens on `host`."""

    def __init__(self, host: str) -> None:
        self.host = host

    async def __call__(self, scope: Message, receive: Callable[[], Awaitable[Message]], send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                # MONAI Label's page for its log would have a browser fetch scripts from elsewhere.
                MutableHeaders(scope=message)["content-security-policy"] = "default-src 'none'"
            await send(message)

        if scope["type"] == "http" and (reason := get_rejection_reason(Headers(scope=scope), self.host)):
            await JSONResponse({"detail": reason}, status_code=403)(scope, receive, send_with_policy)
        else:
            await app(scope, receive, send_with_policy)
