"""What the OpenAPI docs say of `POST /predict`."""

from typing import Any

from pydantic import TypeAdapter

from bayesian_transformer._workflow.serving import limits
from bayesian_transformer._workflow.serving.body import Body

_REFUSALS = {
    401: "The server has a token, and the request lacks it",
    403: "The server has no token, and the Host header is not loopback",
    408: f"The body took over {limits.BODY_SECONDS} seconds to arrive",
    413: f"The body is over {limits.BODY_BYTES} bytes",
    415: "The content type is not application/json",
    422: "The body does not fit the schema",
    429: "The queue is full: see the Retry-After header",
    500: "The model failed on these texts",
}
SECURITY_SCHEMES = {"bearer": {"type": "http", "scheme": "bearer"}}


def predict_operation(fields: dict[str, Any], needs_token: bool) -> dict[str, Any]:
    answers = {"type": "array", "items": _object(fields)}
    refusal = _json(_object({"detail": str}))
    return {
        "requestBody": {"required": True, **_json(Body.model_json_schema())},
        "responses": {
            "200": {"description": "An answer for each text, in order", **_json(answers)},
            **{str(code): {"description": why, **refusal} for code, why in _REFUSALS.items()},
        },
        "security": [{name: []} for name in SECURITY_SCHEMES if needs_token],
    }


def _object(fields: dict[str, Any]) -> dict[str, Any]:
    """A number that is not finite is null."""
    properties = {
        name: TypeAdapter(kind | None if kind is float else kind).json_schema()
        for name, kind in fields.items()
    }
    return {"type": "object", "properties": properties, "required": list(fields)}


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}
