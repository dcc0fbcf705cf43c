from habana_frameworks.torch.utils.internal import is_lazy


def mark_step():
    if not is_lazy():
        raise RuntimeError("mark_step is for lazy mode")  # the real one warns
