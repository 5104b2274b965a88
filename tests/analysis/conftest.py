from tests.fitting.conftest import _figures_off_screen  # noqa: F401
