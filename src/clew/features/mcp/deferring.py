"""A quicker import of the protocols' SDKs."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock

from pydantic import BaseModel

_LOCK = Lock()


@contextmanager
def deferred_models() -> Iterator[None]:
    """Models defined within build their validators at first use. An SDK has hundreds, and a session uses a few."""
    with _LOCK:
        before = BaseModel.model_config
        BaseModel.model_config = {**before, "defer_build": True}
        try:
            yield
        finally:
            BaseModel.model_config = before
