import pytest

from lightmeter.metrics.kernels import arrays


@pytest.fixture(params=["numpy", "torch"])
def backend(request, monkeypatch):
    """With "torch", the CPU runs the code that accelerators run."""
    if request.param == "torch":
        monkeypatch.setattr(arrays, "NUMPY_ON_CPU", False)
    return request.param
