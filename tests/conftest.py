from contextlib import ExitStack

from hypothesis import settings

from fedfreq_simulations.offline import offline

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_configure(config):
    """Before any test imports Flower or Ray, and for every process that a test starts."""
    stack = ExitStack()
    stack.enter_context(offline())
    config.add_cleanup(stack.close)
