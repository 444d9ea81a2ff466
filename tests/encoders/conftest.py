import pytest
from safetensors.numpy import save_file

from tests.encoders import timm_golden


@pytest.fixture(scope="session")
def resnet18_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "model.safetensors"
    save_file(timm_golden.create_state_dict("resnet18"), path)
    return str(path)
