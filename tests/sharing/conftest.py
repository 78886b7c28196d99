from tests.sharing.share import config, no_ray  # noqa: F401
