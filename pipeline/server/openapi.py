"""Describes the server's requests in OpenAPI 3.1, from the columns of the model that it serves."""

from typing import Any

import crossfuse
from crossfuse.pipeline.reports.pages import render
from crossfuse.pipeline.serve.predictor import answer_names
from crossfuse.pipeline.server.served import Version
from crossfuse.pipeline.server.state import Limits

Schema = dict[str, Any]
_ID = {"type": ["string", "integer", "boolean", "null"]}
_NUMBER = {"type": ["number", "string", "boolean", "null"]}
_ROLES: dict[str, Schema] = {
    "id": _ID | {"description": "An id. Send one above 2^53 as a string, and bytes as base64."},
    "ids": {"type": ["array", "null"], "items": _ID, "description": "Ids, the oldest first."},
    "number": _NUMBER | {"description": "A number."},
    "vector": {"type": ["array", "null"], "items": _NUMBER, "description": "A list of numbers."},
    "text": {"type": ["string", "null"], "description": "Text."},
    "time": {"type": ["string", "number", "null"], "description": "ISO 8601, or a Unix time."},
}
_ERRORS = {
    "400": "The request is malformed. `message` names the cause.",
    "401": "The bearer token is missing or wrong.",
    "413": "The request has too many bytes or rows.",
    "503": "The server is overloaded. Try again.",
}


def description(version: Version, limits: Limits, has_token: bool) -> Schema:
    roles = version.predictor.encoders.roles
    answer: Schema = {"index": {"type": "integer", "description": "Only with `top_k`."}}
    for score, decision in answer_names(version.predictor.target):
        answer |= {score: {"type": "number"}} | (
            {decision: {"type": "boolean"}} if decision else {}
        )
    columns, text = _reference("Columns"), {"type": "string"}
    rows = {"type": "array", "items": columns, "maxItems": limits.rows}
    request = {"context": columns, "candidates": rows, "top_k": {"type": "integer", "minimum": 1}}
    split = _object({"columns": {"type": "array", "items": text}, "data": {"type": "array"}})
    forms = {"dataframe_records": rows, "dataframe_split": split, "instances": rows, "inputs": {}}
    files = {"text/csv": {"schema": text}, "application/vnd.apache.parquet": {}}
    predictions = {"type": "array", "items": _object(answer)}
    return {
        "openapi": "3.1.0",
        "info": {"title": version.model_uri, "version": crossfuse.__version__},
        "paths": {
            "/rank": _post(
                "Scores candidates. Each column is in the context or in the candidates.",
                _json(_object(request) | {"required": ["candidates"]}),
            ),
            "/invocations": _post(
                "Scores rows that have every column, in MLflow's formats.",
                _json(_object(forms) | {"minProperties": 1}) | files,
            ),
        },
        "components": {
            "schemas": {
                "Columns": _object({column: _ROLES[role] for column, role in roles.items()}),
                "Answer": _object({"model_uri": text, "predictions": predictions}),
                "Error": _object({"model_uri": text, "error_code": text, "message": text}),
            },
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"token": []}] if has_token else [],
    }


def page(version: Version, limits: Limits, has_token: bool) -> str:
    described = description(version, limits, has_token)
    nulls = dict.fromkeys(version.predictor.encoders.roles)
    return render("server.html.jinja", **described, limits=limits, nulls=nulls, errors=_ERRORS)


def _post(summary: str, content: Schema) -> Schema:
    responses = {"200": {"description": "The scores.", "content": _json(_reference("Answer"))}}
    for status, meaning in _ERRORS.items():
        responses[status] = {"description": meaning, "content": _json(_reference("Error"))}
    body = {"required": True, "content": content}
    return {"post": {"summary": summary, "requestBody": body, "responses": responses}}


def _object(properties: Schema) -> Schema:
    return {"type": "object", "properties": properties}


def _json(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}


def _reference(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}
