"""Any other decoder that transformers implements: its own model class, over our paged attention.

Only this file may be imported where transformers is not installed.
"""

from omnihal.models.protocols import Processor
from omnihal.platforms.optional_import import BrokenImport, import_optional
from omnihal.runtime.loading.config import Config

_OLDEST = (5, 17)
_INSTALL = "pip install 'transformers>={}.{}'".format(*_OLDEST)


def processor_class(config: Config, families: str) -> type[Processor]:
    """For a `model_type` that none of omnihal's own `families` has."""
    known = f"and omnihal runs: {families}; other decoders run through transformers"
    try:
        transformers = import_optional("transformers")
    except BrokenImport as error:
        config.refuse("model_type", f"{known}, which {error}")
    if transformers is None:
        config.refuse("model_type", f"{known}, so install it: {_INSTALL}")
    if tuple(map(int, transformers.__version__.split(".")[:2])) < _OLDEST:
        config.refuse("model_type", f"{known}, and {transformers.__version__} is too old: {_INSTALL}")
    try:
        from omnihal.models.via_transformers.config import ClassProcessor
        from omnihal.models.via_transformers.skeleton import class_names
    except ImportError as error:  # Some of the names that they import are private.
        config.refuse("model_type", f"{known}, and omnihal cannot use {transformers.__version__}: {error}")
    if not class_names(config.string("model_type")):
        config.refuse(
            "model_type",
            f"{known}, but its version {transformers.__version__} has no such decoder. "
            "A checkpoint's own code is never run",
        )
    return ClassProcessor
