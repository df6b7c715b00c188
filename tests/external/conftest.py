import pytest

from tests.external.doubles import fastdeploy_python, vllm_program


@pytest.fixture(scope="session")
def vllm(tmp_path_factory):
    """The flags that run the double."""
    program = vllm_program(tmp_path_factory.mktemp("vllm"))
    return "--engine", "vllm", "--engine-bin", program, "--served-model-name", "toy"


@pytest.fixture(scope="session")
def fastdeploy(tmp_path_factory):
    python = fastdeploy_python(tmp_path_factory.mktemp("fastdeploy"))
    return "--engine", "fastdeploy", "--engine-bin", python, "--served-model-name", "toy", "--device", "auto"
