from tests.models.conftest import kernels, one_torch_thread  # noqa: F401
