"""Pixels and labels as tables and arrays spell them, turned into bytes and whole numbers or words."""

import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from ...errors import InputError
from ..images import plain_name
from .doubts import OTHER_DATA, ROUNDED

MISSING = {"", "nan", "na", "n/a", "#n/a", "null", "none", "?"}
OFF_LEVEL = 0.2  # of one of the 256 levels: more than a pixel loses when it is written with three decimals


class Pixels:
    """Collects blocks of pixel rows that are all whole numbers 0-255, or all fractions 0-1.

    `locate` turns the number of a row into its place in the file, for messages.
    """

    def __init__(self, locate: Callable[[int], str]) -> None:
        self.locate = locate
        self.blocks: list[np.ndarray] = []
        self.count = 0
        self.whole = False  # a value above 1 has been seen
        self.fractions = False
        self.rounded = False  # many fractions lay between two levels

    def add(self, block: np.ndarray) -> None:
        self.refuse(block, ~((block >= 0) & (block <= 255)), "is outside 0-255")
        large = block > 1
        fractional = block != np.rint(block) if block.dtype.kind == "f" else np.zeros(1, bool)
        if not (self.whole or self.fractions):  # the majority decides, so that the odd value is the one named
            self.whole = large.sum() > fractional.sum()
            self.fractions = bool(fractional.any()) and not self.whole
            if self.whole:  # the earlier blocks held only 0 and 1, and were taken for fractions
                self.blocks = [earlier // 255 for earlier in self.blocks]
        if self.whole:
            self.refuse(block, fractional, "is a fraction, but the others are whole numbers 0-255")
        else:
            self.refuse(block, large, "is outside 0-1, the range of the others")
            self.rounded = self.rounded or are_between_levels(block)
        self.blocks.append((block if self.whole else np.rint(block * 255.0)).astype(np.uint8))
        self.count += len(block)

    def refuse(self, block: np.ndarray, wrong: np.ndarray, reason: str) -> None:
        if wrong.any():
            row, column = np.argwhere(wrong)[0]
            problem = f"{self.locate(self.count + row)}: pixel {column + 1}, {block[row, column]:g}, {reason}"
            if wrong.sum() > 1:  # one alone is more likely a slip
                problem += f". Pixels must be whole numbers 0-255, or all within 0-1. {OTHER_DATA}"
            raise InputError(problem)

    def collected(self) -> np.ndarray:
        return np.concatenate(self.blocks) if self.blocks else np.zeros((0, 0), np.uint8)

    def doubts(self) -> tuple[str, ...]:
        return (ROUNDED,) if self.rounded else ()


def are_between_levels(fractions: np.ndarray) -> bool:
    levels = fractions[fractions > 0].astype(np.float32) * 255
    is_off = (abs(levels - np.rint(levels)) > OFF_LEVEL) | (levels < 0.5)
    return bool(is_off.sum() > 0.1 * len(levels))


def is_square(count: int) -> bool:
    return count > 1 and math.isqrt(count) ** 2 == count


def square_side(count: int, where: object) -> int:
    if not is_square(count):
        raise InputError(f"{where}: {count} pixels do not make a square image (784 make 28x28). {OTHER_DATA}")
    return math.isqrt(count)


def as_number(text: str) -> float | None:
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return None
    return number if abs(number) < 2**53 else None


def parse_labels(texts: Sequence[str], locate: Callable[[int], str]) -> np.ndarray | None:
    """Whole numbers if every label is one, else words; None if all are blank."""
    texts = [unicodedata.normalize("NFC", text) for text in texts]
    counts = Counter(texts)
    if all(text.casefold() in MISSING for text in counts):
        return None
    numbers = {text: number for text in counts if (number := as_number(text)) is not None}
    mostly_numbers = 2 * sum(counts[text] for text in numbers) > len(texts)
    fractions = [text for text, number in numbers.items() if not number.is_integer()]
    if sum(counts[text] for text in fractions) > 1:
        problem = f"the label is {fractions[0]!r}, and others are fractions too; expected classes, not quantities"
        raise InputError(f"{locate(texts.index(fractions[0]))}: {problem}. {OTHER_DATA}")
    for text, count in counts.items():
        stray_word = mostly_numbers and text not in numbers and count == 1
        if text.casefold() in MISSING or stray_word or not numbers.get(text, 0.0).is_integer():
            problem = f"the label is {text!r}" if text else "the label is missing"
            raise InputError(f"{locate(texts.index(text))}: {problem}; expected a class's whole number or name")
    if len(numbers) < len(counts):
        check_spelling(texts, locate)
        return np.array(texts)
    return np.array([numbers[text] for text in texts], dtype=np.int64)


def check_spelling(texts: Sequence[str], locate: Callable[[int], str]) -> None:
    """Refuse `coat` among many `Coat`s. Single letters, such as a and A, may be two classes."""
    spellings: dict[str, str] = {}
    for text, _ in Counter(texts).most_common():
        usual = spellings.setdefault(plain_name(text), text)
        if usual != text and len(plain_name(text)) > 1 and as_number(text) is None:
            raise InputError(
                f"{locate(texts.index(text))}: the label {text!r} is {usual!r} elsewhere; spell them alike"
            )
