"""flowdata, with a loader that yields flowcore tensors."""

from typing import Any

import flowdata
from flowcore.tensors.creation import as_tensor
from flowdata import *  # noqa: F403

__all__ = flowdata.__all__


class DataLoader[T](flowdata.DataLoader[T]):  # type: ignore[no-redef]
    def __init__(self, *args: Any, to: Any = as_tensor, **kwargs: Any) -> None:
        super().__init__(*args, to=to, **kwargs)
