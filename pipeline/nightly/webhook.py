"""Tells a chat channel or a pager how a night ended."""

import logging
import os
from collections.abc import Mapping
from typing import Any

import requests

from crossfuse.pipeline.storage.credentials import WEBHOOK_VARIABLE

TIMEOUT_SECONDS = 10

log = logging.getLogger(__name__)


def notify(text: str, fields: Mapping[str, Any]) -> None:
    """The address is a secret, so it comes from the environment and appears in no message."""
    if not (url := os.environ.get(WEBHOOK_VARIABLE)):
        return
    # Slack shows `text`, and would act on a value such as <!channel> in the user's data.
    shown = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    try:
        answer = requests.post(url, json={"text": shown, **fields}, timeout=TIMEOUT_SECONDS)
    except (requests.RequestException, ValueError) as error:
        log.warning(f"The webhook failed: {type(error).__name__}.")
        return
    if not answer.ok:
        log.warning(f"The webhook answered with status {answer.status_code}.")
