import warnings

import pytest

from tests.parties.groups import form


@pytest.fixture(autouse=True)
def toy_rings_load_quietly():
    warnings.filterwarnings("ignore", "INSECURE")


@pytest.fixture
def formed():
    return form()
