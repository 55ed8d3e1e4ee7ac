"""Reads the plain values in what `torch.save` wrote, and imports none of the classes that it names.

A checkpoint's arguments hold enums of the Megatron-LM that wrote it, which the installed release may lack.
"""

import argparse
import io
import pickle
from collections import OrderedDict
from types import SimpleNamespace
from typing import Any

import torch

_BUILT = {(kind.__module__, kind.__name__): kind for kind in (argparse.Namespace, SimpleNamespace, OrderedDict)}


class _Skipped:
    """Stands for any other class or function, and for what it would have made."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    __setstate__ = __setitem__ = __call__ = append = extend = __init__


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _BUILT.get((module, name), _Skipped)


def load_plain_values(file: io.BytesIO) -> Any:
    def load(file: io.BytesIO, **options: Any) -> Any:
        return _Unpickler(file, **options).load()

    module = SimpleNamespace(__name__=__name__, Unpickler=_Unpickler, load=load)
    return torch.load(file, map_location="cpu", pickle_module=module, weights_only=False)
