"""The packages of the extra `save`, imported when first needed."""

import importlib
from typing import Any


def require(module: str, user: str = "Saving") -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ImportError(f'{user} needs {module.split(".")[0]}: pip install ".[save]".') from None
