"""The rows that a recipe trains, validates and tests on. They are the same for every seed."""

import dataclasses

from bayesian_transformer._data.texts import Texts
from benchmarks._imdb.data import Corpus
from benchmarks._imdb.recipe import Recipe

_SEED = 0
_SEEN_ROWS = 2000


@dataclasses.dataclass(frozen=True)
class Splits:
    corpus: Corpus
    train: Texts
    seen: Texts  # a sample of the training rows, cut as test rows are: for the generalisation gap
    validation: Texts
    test: Texts  # in file order
    test_rows: list[int]  # their numbers in the file

    def scored(self) -> dict[str, Texts]:
        return {"seen": self.seen, "validation": self.validation, "test": self.test}


def make_splits(corpus: Corpus, recipe: Recipe) -> Splits:
    train, validation = corpus.train.split(recipe.validation_share)
    train = train.subset(recipe.train_rows or len(train), _SEED)
    rows = corpus.test.sample_rows(recipe.test_rows or len(corpus.test), _SEED)
    scored = (train.subset(_SEEN_ROWS, _SEED), validation, corpus.test.select(rows))
    seen, validation, test = (texts.truncated(recipe.test_length) for texts in scored)
    in_file = [corpus.test_rows[row] for row in rows]
    return Splits(corpus, train.truncated(recipe.train_length), seen, validation, test, in_file)
