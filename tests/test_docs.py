"""The documentation's examples run, and its pages are well formed."""

import re
from pathlib import Path

import pytest
from docutils import nodes
from docutils.core import publish_doctree

import mpsampler
from tests.failures.helpers import ROOT, run_python
from tests.ray_guard import require_loopback_only

PAGES = {page.name: page for page in [ROOT / "README.rst", *sorted(ROOT.glob("docs/*.rst"))]}


def parse(page):
    settings = {"halt_level": 2, "syntax_highlight": "none"}
    return publish_doctree(page.read_text(), source_path=str(page), settings_overrides=settings)


def examples(page):
    blocks = parse(page).findall(nodes.literal_block)
    return [block.astext() for block in blocks if "python" in block["classes"]]


@pytest.mark.parametrize(
    "name", [name for name, page in PAGES.items() if "code-block:: python" in page.read_text()]
)
def test_examples_run(name):
    """A page's Python blocks make one script."""
    script = "\n\n".join(examples(PAGES[name]))
    assert "import" in script
    if "RaySampler(" in script:
        require_loopback_only()
    Path("example.py").write_text(script)
    run_python("example.py")


@pytest.mark.parametrize("name", PAGES)
def test_links_and_images_exist(name):
    tree = parse(PAGES[name])
    targets = [node.get("refuri") for node in tree.findall(nodes.reference)]
    targets += [node["uri"] for node in tree.findall(nodes.image)]
    local = [target for target in targets if target and ":" not in target]
    assert [target for target in local if not (PAGES[name].parent / target).exists()] == []


def test_every_page_and_public_name_is_listed():
    readme, api = PAGES["README.rst"].read_text(), PAGES["api.rst"].read_text()
    assert [name for name in PAGES if f"docs/{name}" not in readme] == ["README.rst"]
    assert [name for name in mpsampler.__all__ if not re.search(rf"``{name}\b", api)] == []
