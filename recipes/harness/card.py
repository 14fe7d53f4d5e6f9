"""What a checkpoint says about its model, so that it can be used without the script that trained it. All is JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from flowvision import transforms


@dataclass(frozen=True)
class Preprocessing:
    """How a picture becomes the model's input. There is a `mean` and a `std` for each channel: one, or three."""

    size: int
    """The side of the square that is cut from the centre."""
    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    resize: int | None = None
    """The length that the shorter side is first scaled to, if that is not `size`."""

    def to_tensor(self) -> transforms.Compose:
        """For images that already have the right size and channels."""
        is_plain = not any(self.mean) and set(self.std) == {1}
        scaling = [] if is_plain else [transforms.Normalize(self.mean, self.std)]
        return transforms.Compose([transforms.ToTensor(), *scaling])

    def transform(self) -> transforms.Compose:
        """For any RGB image."""
        grey = [transforms.Grayscale()] if len(self.mean) == 1 else []
        framing = [transforms.Resize(self.resize or self.size), transforms.CenterCrop(self.size)]
        return transforms.Compose([*grey, *framing, *self.to_tensor().transforms])


@dataclass(frozen=True)
class Card:
    model: str
    """The name under which `recipes.predict` finds the model's constructor."""
    classes: Sequence[str]
    preprocessing: Preprocessing
    arguments: Mapping[str, int] = field(default_factory=dict)
    """For that constructor, besides `num_classes`."""

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        card = cls(**{**data, "preprocessing": Preprocessing(**data["preprocessing"])})
        # A string could be `weights=`, which would make reading a checkpoint fetch a file.
        if not all(type(value) is int for value in card.arguments.values()):
            raise ValueError(f"expected whole numbers as the model's arguments, got {card.arguments}")
        return card
