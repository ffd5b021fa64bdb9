"""What an exported file serves: its inputs, and the code that answers them."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cardcp.conformal.base import Method
from cardcp.prediction import Segments
from cardcp.tables.missing import AMONG_VALUES

CHECKED_ROWS = 200
NEW_WORD = "a word that no row had"
MOST_PADDED = 2000  # words, up to which each is also known with a space before or after it

Feed = dict[str, NDArray[Any]]
"""Rows as ONNX Runtime takes them, by the names of the inputs."""

Tensors = dict[str, Tensor]


class Input(NamedTuple):
    """One input of the file.

    Attributes:
        kind: What it holds, for the metadata: `number`, `category`, `date`, `time`, ….
        dtype: Torch's, or None for text.
        shape: That of one row.
    """

    name: str
    kind: str
    dtype: torch.dtype | None = torch.float64
    shape: tuple[int, ...] = ()


class Lookup(NamedTuple):
    """Gives each cell of an input its code, or else the `default`."""

    source: str
    codes: Mapping[Any, int]
    default: int

    @classmethod
    def of_words(
        cls, source: str, words: Iterable[Any], read: Callable[[list[str]], Any], default: int
    ) -> "Lookup":
        """Tabulate the codes that `read` gives to the words' usual spellings, and to gaps."""
        known = [word for word in words if word is not None]
        texts = {text for word in known for text in _spellings(word)} | {"0", "1"}
        if len(known) <= MOST_PADDED:
            texts |= {padded for text in texts for padded in (f" {text}", f"{text} ", f" {text} ")}
        tried = sorted(texts | AMONG_VALUES | {"", " "})
        found = zip(tried, map(int, read(tried)), strict=True)
        codes = {text: code for text, code in found if code != default or not text}
        return cls(source, codes, default)

    def __call__(self, numbers: Tensor) -> Tensor:
        """Look up numbers. Torch has no text, so a LabelEncoder node looks that up instead."""
        keys, codes = torch.tensor([*self.codes], dtype=torch.float64), [*self.codes.values()]
        places = torch.searchsorted(keys[:-1], numbers)
        found = torch.tensor(codes)[places].where(keys[places] == numbers, self.default)
        return found.masked_fill(numbers.isnan(), codes[-1])


@dataclass(frozen=True)
class Placed(Segments):
    """Segments given as each row's index among the calibration's, which a `Lookup` has found."""

    found: Tensor

    @classmethod
    def of(cls, found: Tensor) -> "Placed":
        return cls(np.array([], str), found)

    def places(self, known: Sequence[str]) -> Tensor:
        return self.found


class Served(ABC):
    """A predictor as an ONNX file serves it. Each form of input has a subclass.

    Attributes:
        words: The lookups of the text inputs, by the keys under which `answers` gets their codes.
        about: Further metadata, as plain values.
    """

    def __init__(self, method: Method, inputs: Sequence[Input], about: Mapping[str, Any]) -> None:
        self.method, self.inputs, self.about = method, [*inputs], dict(about)
        self.words: dict[Any, Lookup] = {}

    @abstractmethod
    def answers(self, given: Mapping[Any, Tensor]) -> tuple[Tensors, Tensor]:
        """Return the outputs, and which rows Python would refuse. This is what is traced.

        Args:
            given: Each input of numbers by its name, and the codes of `words` by their keys.
        """

    @abstractmethod
    def examples(self, random: np.random.Generator) -> Feed:
        """Draw valid rows, some of them unusual, on which the file is compared with Python."""

    @abstractmethod
    def expected(self, feed: Feed) -> Tensors:
        """Return Python's outputs for these rows, read as Python reads them."""

    def refine(self) -> bool:
        """Switch to tracing in double precision. Return False if there is nothing to switch."""
        return False

    def shaped(self, found: Tensors) -> Tensors:
        """Return the outputs as the file gives them."""
        own = {name: values for name, values in found.items() if name != "label"}
        return {name: each[:, 0] if each.shape[1:] == (1,) else each for name, each in own.items()}


def _spellings(word: str) -> set[str]:
    forms = {word, word.lower(), word.upper(), word.capitalize(), word.title()}
    if re.fullmatch(r"-?\d+(\.\d+)?", word):
        point = word if "." in word else f"{word}."
        forms |= {word.lstrip("0"), *(point + "0" * zeros for zeros in range(1, 4))}
    return forms
