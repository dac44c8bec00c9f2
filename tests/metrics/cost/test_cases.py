import pytest

from tests.metrics import reference


@pytest.mark.parametrize(("case", "data"), reference.load("cost"))
def test_reference_case(case, data, backend):
    reference.run(case, data)
