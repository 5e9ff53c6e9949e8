"""The manual's examples run, and its links lead somewhere. Sphinx checks the rest, in CI."""

import re
import textwrap
from pathlib import Path

import pytest
from docutils import nodes
from docutils.core import publish_doctree

import mpsampler
from tests.failures.helpers import ROOT, run_python
from tests.ray_guard import require_loopback_only

README = ROOT / "README.rst"
PAGES = {page.name: page for page in [README, *sorted(ROOT.glob("docs/*.rst"))]}
BLOCK = re.compile(r"^( *)\.\. code-block:: python\n((?:\1 +:.*\n)*)((?:\1 .*\n|\n)+)", re.M)


def script_of(text):
    """A page's Python blocks as one script, without those marked ``:class: not-run``."""
    blocks = BLOCK.findall(text)
    return "".join(textwrap.dedent(code) for _, options, code in blocks if "not-run" not in options)


def test_script_holds_the_blocks_that_run_and_no_prose():
    page = """\
        .. code-block:: python
            :emphasize-lines: 1

            if a:

                b()
        Prose.

        .. code-block:: python
            :class: not-run

            c()

        - An item.

          .. code-block:: python

            d()

          More of the item.
        """
    assert script_of(textwrap.dedent(page)) == "\nif a:\n\n    b()\n\nd()\n\n"


@pytest.mark.parametrize(
    "name", [name for name, page in PAGES.items() if script_of(page.read_text())]
)
def test_examples_run(name):
    script = script_of(PAGES[name].read_text())
    if "RaySampler(" in script:
        require_loopback_only()
    Path("example.py").write_text(script)
    run_python("example.py")


def test_readme_renders_without_sphinx_and_its_links_exist():
    settings = {"halt_level": 2, "syntax_highlight": "none"}
    tree = publish_doctree(README.read_text(), settings_overrides=settings)
    targets = [node.get("refuri") for node in tree.findall(nodes.reference)]
    local = [target for target in targets if target and ":" not in target]
    assert local
    assert [target for target in local if not (ROOT / target).exists()] == []


def test_reference_lists_every_top_level_name():
    page = (ROOT / "docs/reference/sampler.rst").read_text()
    assert set(mpsampler.__all__) - set(re.findall(r"^\.\. auto\w+:: (\w+)", page, re.M)) == set()


def test_pages_link_to_each_other_in_a_way_that_survives_the_build():
    pages = [page for page in PAGES.values() if page != README]
    assert [
        page.name for page in pages if re.search(r"<[^<>:]*\.(rst|py)>`_", page.read_text())
    ] == []
