"""Scores a request's candidates, with the columns that they share given once."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from crossfuse.pipeline.data.sources.flat import parents
from crossfuse.pipeline.errors import InputError, did_you_mean
from crossfuse.pipeline.serve.frames import columns_of, opened, read_columns
from crossfuse.pipeline.serve.predictor import Predictor
from crossfuse.pipeline.serve.unseen import UnseenIds


def ranked(
    predictor: Predictor,
    context: Any,
    candidates: Any,
    top_k: Any = None,
    unseen: UnseenIds | None = None,
) -> dict[str, np.ndarray]:
    """The answers in the candidates' order or, with `top_k`, the best first with their `index`."""
    context = context.to_dict() if isinstance(context, pd.Series) else context
    if not isinstance(context, Mapping):
        raise InputError("`context` must map each column that the candidates share to its value.")
    if top_k is not None and (not isinstance(top_k, Integral) or top_k is True or top_k < 1):
        raise InputError(f"`top_k` must be a whole number from 1 up, and not {top_k!r:.40}.")
    outputs = np.empty((0, len(predictor.target.each)), np.float32)
    if not (isinstance(candidates, list) and not candidates):
        roles = predictor.encoders.roles
        names = {column: {column, *parents(column)} for column in roles}
        shared = {c: role for c, role in roles.items() if not names[c].isdisjoint(context)}
        listed, cells = opened(candidates)
        given = set(listed)
        if both := [column for column in shared if names[column] & given]:
            raise InputError(f"{both[0]!r} is in the context and in the candidates. Give it once.")
        if missing := [column for column in roles if not names[column] & {*given, *context}]:
            hint = did_you_mean(missing[0], map(str, {*given, *context} - {*roles}))
            raise InputError(
                f"Neither the context nor the candidates have {', '.join(map(repr, missing))}."
                f"{hint or ' Add each, if only as null.'}"
            )
        if len(shared) == len(roles):
            raise InputError("The context has every column, so the candidates can't differ.")
        own = read_columns(listed, cells, {c: r for c, r in roles.items() if c not in shared})
        outputs = predictor.outputs(own, unseen, columns_of([context], shared))
    if top_k is None:
        return predictor.answers(outputs)
    best = np.argsort(-outputs[:, 0], kind="stable")[:top_k]
    return {"index": best} | predictor.answers(outputs[best])
