"""From a request to its texts. FastAPI's own parsing would quote them in its errors."""

import asyncio
import codecs
from typing import Annotated

from fastapi import HTTPException, Request
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from bayesian_transformer._workflow.serving import limits

_EXPECTED = 'expected {"inputs": ["text", ...]}'


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    inputs: list[Annotated[str, Field(max_length=limits.TEXT_CHARACTERS)]] = Field(
        max_length=limits.REQUEST_TEXTS, fail_fast=True, examples=[["A joy to watch."]]
    )


async def read_texts(request: Request) -> list[str]:
    # A browser sends JSON to another site only if that site agrees, which this one never does.
    media_type = request.headers.get("content-type", "").partition(";")[0]
    if media_type.strip().lower() != "application/json":
        raise HTTPException(415, "expected the header 'Content-Type: application/json'")
    _check_size(int(request.headers.get("content-length", 0)))
    try:
        body = await asyncio.wait_for(_read(request), limits.BODY_SECONDS)
    except asyncio.TimeoutError:
        detail = f"the body took over {limits.BODY_SECONDS} seconds to arrive"
        raise HTTPException(408, detail, {"Connection": "close"}) from None
    try:  # This parser refuses lone surrogates, which `json` would pass on to the tokenizer.
        return Body.model_validate_json(body.removeprefix(codecs.BOM_UTF8)).inputs
    except ValidationError as error:
        raise HTTPException(422, _describe(error)) from None


async def _read(request: Request) -> bytearray:
    body = bytearray()
    async for chunk in request.stream():
        _check_size(len(body) + len(chunk))  # A chunked body declares no length.
        body += chunk
    return body


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise HTTPException(413, f"the body is over {limits.BODY_BYTES} bytes; send fewer texts")


def _describe(error: ValidationError) -> str:
    first = error.errors()[0]
    if first["loc"][:1] != ("inputs",):  # An unknown key may itself be a text.
        return f"{first['msg']}; {_EXPECTED}"
    place = "inputs" + "".join(f"[{index}]" for index in first["loc"][1:])
    return f"{place}: {first['msg']}; {_EXPECTED}"
