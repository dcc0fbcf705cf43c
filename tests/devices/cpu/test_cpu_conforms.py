from tests.support.conformance import conformance

subject, test_conformance = conformance("cpu")
