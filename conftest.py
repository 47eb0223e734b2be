# Naming the plugin here lets the examples run from a checkout that is not installed.
pytest_plugins = ["pytester", "pytest_kernopt.plugin"]
