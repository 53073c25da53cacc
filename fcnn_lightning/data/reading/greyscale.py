"""Turning pictures into 8-bit grey.

Two choices are made once for a whole set, so that its pictures stay comparable: the pixel range of pictures with more
than 8 bits, and the background behind transparent ones.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from ...console import notice
from ...errors import InputError

SLACK = 0.1  # resizing lets float pictures overshoot their range a little
WIDE_MODES = ("I", "F")  # how Pillow's modes for integers and floats of more than 8 bits begin
BACKGROUND = "ground"  # as checkpoints spell it
GreyChoices = dict[str, Any]  # for each wide mode the value that is white, and the background's shade


@dataclass(frozen=True)
class Survey:
    brightest: dict[str, list[float]]  # for each wide mode, the largest value of each picture
    subject_shade: float  # the mean of the visible pixels, in pictures that are partly transparent


class GreyConverter:
    """Calls `every_picture` only if a choice must be made. `known` holds those made for a model's training set."""

    def __init__(self, every_picture: Callable[[], Iterable[Image.Image]], known: GreyChoices) -> None:
        self.every_picture = every_picture
        self.known = known
        self.choices: GreyChoices = {}

    @cached_property
    def survey(self) -> Survey:
        brightest = defaultdict(list)
        total, count = 0, 0
        for picture in self.every_picture():
            if picture.mode[0] in WIDE_MODES:
                finite = np.nan_to_num(np.array(picture), posinf=0)
                brightest[picture.mode[0]].append(float(finite.max()))
            elif picture.has_transparency_data:
                grey, alpha = map(np.array, grey_and_alpha(picture))
                if not alpha.all():
                    visible = grey[alpha > 0]
                    total += int(visible.sum())
                    count += len(visible)
        return Survey(brightest, total / count if count else 255)

    def white(self, mode: str, where: object) -> float:
        """The top of the pixel range: 1 for fractions, or else the first of 255, 511, 1023, ... that fits."""
        if mode in self.choices:
            return self.choices[mode]
        top = max(self.survey.brightest[mode])
        known = self.known.get(mode, 0)
        if mode == "F" and top <= 1 + SLACK:
            fitting = 1
        elif mode == "F" and top < 16 and known < 255:
            raise InputError(f"{where}: the float pictures reach {top:.3g}; scale them to 0-1 or to 0-255")
        else:
            bits = max(8, math.floor(top).bit_length())
            fitting = 2**bits - 1
        white = self.choices[mode] = max(fitting, known)
        usual = float(np.median(self.survey.brightest[mode]))
        if usual < white / 8:
            whose = "the training set" if known > fitting else "their set"
            notice(f"Most pictures reach only {usual:g}, but white is {white:g} in {whose}: they are dark.")
        return white

    def background(self) -> int:
        """The training set's, unless it would hide the subjects. Else black or white, whichever shows them best."""
        if BACKGROUND not in self.choices:
            subject, known = self.survey.subject_shade, self.known.get(BACKGROUND)
            if known is not None and abs(subject - known) > 4:
                self.choices[BACKGROUND] = known
            else:
                self.choices[BACKGROUND] = 255 if subject < 128 else 0
        return self.choices[BACKGROUND]

    def convert(self, picture: Image.Image, where: object) -> np.ndarray:
        """The picture as uint8 (height, width). `where` names it in messages."""
        if picture.mode[0] in WIDE_MODES:  # which Pillow would clip
            wide = np.array(picture)
            white = self.white(picture.mode[0], where)
            if not np.isfinite(wide).all() or wide.min() < -SLACK * white:
                raise InputError(f"{where} has the pixel value {wide.min():g}; expected finite values from 0 up")
            scaled = np.rint(wide * (255 / white)) if white <= 255 else wide // ((white + 1) / 256)
            return scaled.clip(0, 255).astype(np.uint8)
        if picture.has_transparency_data:
            grey, alpha = grey_and_alpha(picture)
            is_opaque = alpha.getextrema()[0] == 255
            picture = grey if is_opaque else Image.composite(grey, Image.new("L", grey.size, self.background()), alpha)
        return np.array(picture.convert("L"))


def grey_and_alpha(picture: Image.Image) -> tuple[Image.Image, ...]:
    return picture.convert("RGBA").convert("LA").split()
