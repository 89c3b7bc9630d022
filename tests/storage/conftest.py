from tests.fetch.conftest import server, short_pauses  # noqa: F401
