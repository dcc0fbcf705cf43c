"""One folder for each device family. A vendor's packages are imported only when a model is loaded on its device."""

from outrider.devices import cpu, cuda, hpu, qaic
from outrider.devices.family import Family

HOST = "cpu"  # the family that every machine has
# In the order that `device="auto"` prefers.
FAMILIES: dict[str, Family] = {"cuda": cuda.FAMILY, "hpu": hpu.FAMILY, "qaic": qaic.FAMILY, HOST: cpu.FAMILY}
