import pytest


@pytest.fixture(autouse=True)
def seeded(same_draws):
    """Every test here draws from torch's default generator."""
