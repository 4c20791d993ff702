from tests.train.conftest import config_file, small_file, small_run  # noqa: F401
