from tests.train.conftest import config_file, history, small_file, small_run  # noqa: F401
