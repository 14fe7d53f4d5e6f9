"""What the recipes share, for any classifier: `parser` and `start` read the options, and `fit` trains."""

from recipes.harness.card import Card, Preprocessing
from recipes.harness.data import add_dataset_option, load_datasets
from recipes.harness.folder import load_checkpoint
from recipes.harness.loop import fit
from recipes.harness.options import at_least, parser, positive, start
from recipes.harness.ranks import say, stop
from recipes.harness.step import Pass, Score

__all__ = [
    "Card", "Pass", "Preprocessing", "Score", "add_dataset_option", "at_least", "fit", "load_checkpoint",
    "load_datasets", "parser", "positive", "say", "start", "stop",
]  # fmt: skip
