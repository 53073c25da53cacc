"""The user's subclass of FCNNClassifier, given as `module=`."""

import inspect
from typing import Any

from lightning import LightningModule

from ..errors import InputError
from ..model.classifier import FCNNClassifier

PASS_THEM_ON = "Write `def __init__(self, **settings): super().__init__(**settings)`, with defaults for any others."


def checked_module(module: Any) -> type[FCNNClassifier]:
    """Refuses anything but a subclass that can be built with the settings as keywords."""
    if isinstance(module, FCNNClassifier):
        name = type(module).__name__
        raise InputError(f"module is an instance of {name}. Pass the class itself: it is built from the settings.")
    if not (isinstance(module, type) and issubclass(module, FCNNClassifier)):
        kind = module if isinstance(module, type) else type(module)
        advice = "Pass a plain nn.Module as the net."
        if issubclass(kind, LightningModule):
            advice = "Derive it from that, or train it as it is with fcnn_lightning.FastTrainer."
        name = getattr(module, "__name__", f"a {kind.__name__}")
        raise InputError(f"module is {name}, which is not a subclass of FCNNClassifier. {advice}")
    try:
        inspect.signature(module).bind(**dict.fromkeys(inspect.signature(FCNNClassifier).parameters))
    except TypeError as error:
        problem = f"{module.__name__} is built with the model's settings as keywords, and its __init__ cannot take them"
        raise InputError(f"{problem} ({error}). {PASS_THEM_ON}") from error
    return module
