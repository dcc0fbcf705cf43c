"""Qualcomm Cloud AI100. What Ray reserves is a QID, of which a card has one or four."""

from outrider.devices.family import Family, count_accel_nodes, is_importable

_DRIVER, _PACKAGE = "qaic", "QEfficient"

FAMILY = Family(
    "QAIC",
    count_cards=lambda: count_accel_nodes(_DRIVER) if is_importable(_PACKAGE) else 0,
    find_obstacle=lambda: None if is_importable(_PACKAGE) else f"Qualcomm's {_PACKAGE} is not installed",
    is_known_to_ray=False,
    max_num_batched_tokens=1024,
    lacks=("int8", "recurrent", "sliding", "prompt_logprobs", "tensor_parallel_size"),
)
