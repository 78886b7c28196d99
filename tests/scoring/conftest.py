from functools import cache

import pytest

from tests.tiny_models import save_tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`save_tiny_model` without the folder. Each model is saved once, so a test must not change its files."""

    @cache
    def saved(family="llama", **options):
        return save_tiny_model(tmp_path_factory.mktemp(family), family, **options)

    return saved
