import os


def pytest_configure(config):
    config.addinivalue_line("markers", "exhaustive: collected only with KERNELS_EXHAUSTIVE=1")


def pytest_collection_modifyitems(config, items):
    """The strict GPU interpreter takes many seconds a call, so CI cannot afford every case."""
    if os.environ.get("KERNELS_EXHAUSTIVE") != "1":
        config.hook.pytest_deselected(
            items=[item for item in items if item.get_closest_marker("exhaustive")]
        )
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]
