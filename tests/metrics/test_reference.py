import pytest

from tests.metrics import reference


@pytest.mark.parametrize(
    ("case", "data"), reference.load("classification") + reference.load("multitask")
)
def test_reference_case(case, data, backend):
    reference.run(case, data)
