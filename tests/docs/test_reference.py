"""The generated pages of the manual are those that today's code gives."""

import ast
import re

import pytest

from tools import reference


@pytest.mark.parametrize("name", reference.PAGES)
def test_a_generated_page_is_up_to_date(name):
    stored = (reference.FOLDER / name).read_text()
    assert stored.splitlines() == reference.render(name).splitlines(), "run `python -m tools.reference`"


def test_the_python_page_shows_valid_python():
    stubs = re.findall(r"^```py\n(.*?)^```", (reference.FOLDER / "python.md").read_text(), re.M | re.S)
    assert stubs
    for stub in stubs:
        ast.parse(stub)
