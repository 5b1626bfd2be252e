import pytest

from tests.files.desk import Desk


@pytest.fixture
def desk(site, tenant):
    return Desk(site, tenant)
