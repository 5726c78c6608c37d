"""After a first start, the server runs its own command again, in the same process.

Packing leaves torch and the compiler's work in memory, which Python cannot unload. The second run
reads the weight cache and needs neither.
"""

import logging
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from inkstream.backends.cuda.probe import gpu_present
from inkstream.language_model import LanguageModel
from inkstream.together import load_together

logger = logging.getLogger(__name__)

RESTARTED = "_INKSTREAM_RESTARTED"


def load_or_restart(sources: Mapping[str, str], **settings: Any) -> dict[str, LanguageModel]:
    """Like `load_together`, but it does not return if a second run would be lighter."""
    may_restart = not os.environ.pop(RESTARTED, None) and "torch" not in sys.modules
    models = load_together(sources, **settings)
    inputs = [sys.argv[0], *filter(None, [settings.get("chat_template")])]
    if (
        may_restart
        and "torch" in sys.modules
        and all(model.in_weight_cache for model in models.values())
        and all(Path(each).is_file() for each in inputs)  # a pipe cannot be read twice
        and (settings.get("device") == "cpu" or not gpu_present())  # torch would probe it again
    ):
        logger.info("Starting again from the packed weights, to free the memory that packing took")
        command = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, command, os.environ | {RESTARTED: "1"})
    return models
