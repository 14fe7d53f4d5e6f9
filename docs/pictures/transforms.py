"""Draws transforms.png. Run `python docs/pictures/transforms.py` from the repository's root."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from flowvision import transforms as T
from flowvision.utils import make_grid

SIDE, VIEWS, CAPTION, GAP, COLUMNS = 64, 4, 18, 12, 3
SHOWN = [
    "RandomCrop(64, padding=12)",
    "RandomResizedCrop(64)",
    "RandomHorizontalFlip()",
    "RandomVerticalFlip()",
    "RandomRotation(45)",
    "RandomAffine(10, (0.2, 0.2), (0.6, 1.2), 25)",
    "ColorJitter(0.5, 0.5, 0.5, 0.2)",
    "RandomGrayscale(0.5)",
    "GaussianBlur(11, (0.1, 4))",
    "RandomErasing(1)",
    "RandAugment(2, 15)",
    "TrivialAugmentWide()",
    "MixUp(num_classes=2)",
    "CutMix(num_classes=2)",
]


def scene(sky: str, ground: str, roof: str) -> np.ndarray:
    picture = Image.new("RGB", (256, 256), sky)
    pen = ImageDraw.Draw(picture)
    pen.rectangle((0, 180, 256, 256), ground)
    pen.ellipse((180, 20, 236, 76), "gold")
    pen.rectangle((44, 120, 160, 212), "ivory")
    pen.polygon([(24, 122), (102, 52), (180, 122)], roof)
    pen.rectangle((62, 156, 92, 212), "saddlebrown")
    pen.rectangle((112, 142, 144, 174), "steelblue")
    return np.asarray(picture.resize((SIDE, SIDE)))


def main() -> None:
    np.random.seed(13)
    day, night = scene("skyblue", "yellowgreen", "firebrick"), scene("midnightblue", "darkgreen", "orchid")[:, ::-1]
    pairs = np.stack([day, night] * (VIEWS // 2))
    strips = {"The two images that go in": pairs}
    for source in SHOWN:
        transform = eval(source, vars(T))  # So that a caption cannot differ from what was run.
        mixes = isinstance(transform, T.MixUp | T.CutMix)
        strips[source] = transform(pairs, np.arange(VIEWS) % 2)[0] if mixes else transform(np.stack([day] * VIEWS))
    width, height = VIEWS * (SIDE + 2) + GAP, SIDE + CAPTION + GAP
    sheet = Image.new("RGB", (COLUMNS * width, len(strips) // COLUMNS * height), "white")
    for number, (caption, views) in enumerate(strips.items()):
        left, top = number % COLUMNS * width + GAP // 2, number // COLUMNS * height + GAP // 2
        ImageDraw.Draw(sheet).text((left + 2, top), caption, "black", ImageFont.load_default(13))
        sheet.paste(Image.fromarray(make_grid(views, pad_value=255)), (left, top + CAPTION))
    sheet.quantize(dither=Image.Dither.NONE).save(Path(__file__).with_suffix(".png"), optimize=True)


if __name__ == "__main__":
    main()
