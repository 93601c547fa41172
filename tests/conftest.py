import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """The folder of other people's goldens and models, which this repository does not hold."""
    if not os.environ.get("NNTR_TEST_DATA"):
        pytest.skip("NNTR_TEST_DATA is not set")
    return Path(os.environ["NNTR_TEST_DATA"]).resolve()
