"""The scale of pictures with more than 8 bits, and the ground of transparent ones: decided once for a whole set."""

import math
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from ...console import notice
from ...errors import InputError

SLACK = 0.1  # resizing lets float pictures overshoot their range a little


class Shading:
    """Looks at `every_picture` only once one needs it. What a model's training set decided, `known`, goes first."""

    def __init__(self, every_picture: Callable[[], Iterable[Image.Image]], known: dict[str, Any]) -> None:
        self.every_picture, self.known = every_picture, known
        self.used: dict[str, Any] = {}  # "I" and "F", Pillow's modes: the value that is white; and "ground"

    @cached_property
    def survey(self) -> dict[str, float]:
        """The largest and the usual top value in each wide mode, and the mean shade of what the cut-outs show."""
        tops, shades, pixels = dict[str, list[float]](), 0.0, 0
        for picture in self.every_picture():
            if (mode := picture.mode[0]) in "IF":
                tops.setdefault(mode, []).append(float(np.nan_to_num(np.array(picture), posinf=0).max()))
            elif picture.has_transparency_data:
                grey, alpha = map(np.array, picture.convert("RGBA").convert("LA").split())
                if not alpha.all():
                    shades, pixels = shades + int(grey[alpha > 0].sum()), pixels + int(np.count_nonzero(alpha))
        found = {mode: max(each) for mode, each in tops.items()}
        found |= {f"usual {mode}": float(np.median(each)) for mode, each in tops.items()}
        return found | {"shown": shades / pixels if pixels else 255}

    def white(self, mode: str, where: object) -> float:
        if mode not in self.used:
            top, known = self.survey[mode], self.known.get(mode, 0)
            fitting = 1 if mode == "F" and top <= 1 + SLACK else 2 ** max(8, math.floor(top).bit_length()) - 1
            if mode == "F" and 1 + SLACK < top < 16 and known < 255:
                raise InputError(f"{where}: the float pictures reach {top:.3g}; scale them to 0-1 or to 0-255")
            self.used[mode] = max(fitting, known)
            if 8 * (usual := self.survey[f"usual {mode}"]) < self.used[mode]:
                whose = "the training set" if known > fitting else "their set"
                notice(
                    f"Most pictures reach only {usual:g}, but white is {self.used[mode]:g} in {whose}: they are dark."
                )
        return self.used[mode]

    def ground(self) -> int:
        """Black or white, whichever the cut-outs stand out from."""
        if "ground" not in self.used:
            shown, known = self.survey["shown"], self.known.get("ground")
            self.used["ground"] = known if known is not None and abs(shown - known) > 4 else 255 * (shown < 128)
        return self.used["ground"]

    def grey(self, picture: Image.Image, where: object) -> np.ndarray:
        if picture.mode[0] in "IF":  # which Pillow would clip
            wide, white = np.array(picture), self.white(picture.mode[0], where)
            if not np.isfinite(wide).all() or wide.min() < -SLACK * white:
                raise InputError(f"{where} has the pixel value {wide.min():g}; expected finite values from 0 up")
            scaled = np.rint(wide * (255 / white)) if white <= 255 else wide // ((white + 1) / 256)
            return scaled.clip(0, 255).astype(np.uint8)
        if picture.has_transparency_data:
            grey, alpha = picture.convert("RGBA").convert("LA").split()
            is_opaque = alpha.getextrema()[0] == 255
            picture = grey if is_opaque else Image.composite(grey, Image.new("L", grey.size, self.ground()), alpha)
        return np.array(picture.convert("L"))
