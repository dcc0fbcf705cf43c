import os


def is_lazy():
    """The real bridge fixes its mode on import. This one lets a process test both."""
    return os.environ.get("PT_HPU_LAZY_MODE", "0") != "0"
