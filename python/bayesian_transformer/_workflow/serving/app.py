"""The routes."""

import asyncio
from collections.abc import Mapping
from typing import Any, Protocol

from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse, Response
from starlette.requests import ClientDisconnect

from bayesian_transformer._workflow.serving import limits, schema
from bayesian_transformer._workflow.serving.batcher import (
    Answers,
    Batcher,
    PredictionFailed,
    QueueFull,
)
from bayesian_transformer._workflow.serving.body import read_texts
from bayesian_transformer._workflow.serving.failures import log_failure
from bayesian_transformer._workflow.serving.guard import Guard


class Model(Protocol):
    @property
    def fields(self) -> Mapping[str, Any]:
        """Each answer's keys, and their types."""

    def predict(self, texts: list[str], /) -> Answers:
        """A text's answer must not depend on the others."""


def make_app(model: Model, token: str | None) -> FastAPI:
    batcher = Batcher(model.predict)
    app = FastAPI(
        title="bayesian-transformer",
        version="1",
        lifespan=lambda _: batcher.running(),
        redoc_url=None,
        redirect_slashes=False,
    )
    app.add_middleware(Guard, token=token)

    @app.post("/predict", openapi_extra=schema.predict_operation(dict(model.fields), bool(token)))
    async def predict(request: Request) -> Response:
        """Answers each text."""
        try:
            return JSONResponse(await _answers(request, batcher))
        except HTTPException:
            raise
        except ClientDisconnect:
            return Response(status_code=400)  # which nobody receives
        except QueueFull:
            headers = {"Retry-After": str(limits.RETRY_SECONDS)}
            raise HTTPException(429, "the queue is full; try again later", headers) from None
        except PredictionFailed:
            pass
        except Exception as error:  # uvicorn would log its message.
            log_failure(error)
        raise HTTPException(500, "the model failed on these texts; see the server's log")

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Answers once the model has loaded, however full the queue is."""
        return {"status": "ok"}

    # FastAPI keeps this dictionary, and serves it.
    app.openapi().setdefault("components", {})["securitySchemes"] = schema.SECURITY_SCHEMES
    return app


async def _answers(request: Request, batcher: Batcher) -> Answers:
    result = batcher.submit(await read_texts(request))
    watcher = asyncio.create_task(_cancel_if_gone(request, result))
    try:
        return await result
    except asyncio.CancelledError:
        if watcher.done():
            raise ClientDisconnect from None
        raise
    finally:
        watcher.cancel()


async def _cancel_if_gone(request: Request, result: asyncio.Future[Answers]) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    result.cancel()
