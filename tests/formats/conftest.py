def pytest_configure(config):
    config.addinivalue_line("markers", "released: needs the git history, for the released commit")
