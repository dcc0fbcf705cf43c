"""In lazy mode, where warming up takes the stand-in least time."""

from tests.support.conformance import conformance
from tests.support.vendors import FEW_BUCKETS

_ROLE = {"device_options": FEW_BUCKETS | {"batch_buckets": [2]}}

subject, test_conformance = conformance("hpu", scorer=_ROLE)
