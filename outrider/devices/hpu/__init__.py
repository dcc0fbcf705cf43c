"""Intel Gaudi."""

from outrider.devices.family import Family, count_accel_nodes, is_importable

_DRIVER, _PACKAGE = "habanalabs", "habana_frameworks"

FAMILY = Family(
    "HPU",
    count_cards=lambda: count_accel_nodes(_DRIVER) if is_importable(_PACKAGE) else 0,
    find_obstacle=lambda: None if is_importable(_PACKAGE) else f"Intel's {_PACKAGE} is not installed",
    torch_device="hpu",
    lacks=("int8", "recurrent"),
)
