"""Any other language of Python's, where a report shows no more than that it is not Triton."""

from pytest_kernopt.backends.languages import Language


class Python(Language):
    name = "python"
    order = 3000
