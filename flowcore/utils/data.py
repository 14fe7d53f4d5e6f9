"""flowdata, with a loader that yields flowcore tensors."""

from typing import Any, TypeVar

import flowdata
from flowcore.tensors.creation import as_tensor
from flowdata import *  # noqa: F403

__all__ = flowdata.__all__

T_co = TypeVar("T_co", covariant=True)


class DataLoader(flowdata.DataLoader[T_co]):  # type: ignore[no-redef]
    def __init__(self, *args: Any, to: Any = as_tensor, **kwargs: Any) -> None:
        super().__init__(*args, to=to, **kwargs)
