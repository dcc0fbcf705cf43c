import os
from pathlib import Path


def __getattr__(name):
    """The real one is read on import. This one follows the environment, so that each test has a cache of its own."""
    if name != "QEFF_HOME":
        raise AttributeError(name)
    return Path(os.environ["QEFF_HOME"])
