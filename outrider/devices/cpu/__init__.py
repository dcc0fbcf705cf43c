"""The CPU backend."""

from outrider.devices.family import Family

FAMILY = Family(torch_device="cpu")
