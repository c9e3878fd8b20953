import importlib.util
import os

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("jax") else ["test_*.py"]
# Read when JAX starts: four simulated devices, and a GPU that torch's tests can still use.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
# These tests spend their time compiling, which LLVM does several times as fast without optimising.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=[pytest.mark.gpu, pytest.mark.jax_gpu])])
def platform(request):
    import jax

    with jax.default_device(jax.devices(request.param)[0]):
        yield request.param
