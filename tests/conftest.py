import contextlib
import functools
import os
from pathlib import Path
from unittest import mock

import pytest
import stacks
import torch
from helpers import run


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """Keep the tests' datasets out of the user's cache."""
    import datasets

    datasets.config.HF_DATASETS_CACHE = os.environ["HF_DATASETS_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def cores():
    """cores(2) gives torch that many until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def plugins():
    """Take back what a test's plug-ins add."""
    from cpo.backbones import BACKBONES
    from cpo.stages import train
    from cpo.tasks import DETECTORS, TASKS

    with contextlib.ExitStack() as stack:
        for registry in (TASKS, DETECTORS, BACKBONES, train.OBJECTIVES):
            stack.enter_context(mock.patch.dict(registry))
        yield


@pytest.fixture(scope="session")
def real():
    """A folder of real photographs and labels, which may not be redistributed with the project."""
    if not os.environ.get("CPO_TEST_DATA"):
        pytest.skip("CPO_TEST_DATA is not set")
    return Path(os.environ["CPO_TEST_DATA"])


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """model("sd") is the folder that stacks.sd fills, made on first use."""

    @functools.cache
    def build(name):
        folder = tmp_path_factory.mktemp(name)
        torch.manual_seed(0)
        getattr(stacks, name)(folder)
        return folder

    return build


@pytest.fixture(scope="session")
def triplets(tmp_path_factory):
    return run("curate", "--tiny --data scenes-12:train --sampler-steps 3", out=tmp_path_factory.mktemp("triplets"))
