"""Sphinx's settings. Build with ``sphinx-build -W docs build/docs``."""

from importlib import metadata

project = "mpsampler"
release = metadata.version("mpsampler")

extensions = ["sphinx.ext.autodoc", "sphinx.ext.napoleon"]
autodoc_default_options = {"members": True, "undoc-members": True}
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
# Spelled out, numpy's array types would take most of the page.
autodoc_typehints = "none"
napoleon_use_ivar = True
add_module_names = False
maximum_signature_line_length = 90
toc_object_entries_show_parents = "hide"
highlight_language = "none"

# A link to a top-level name must resolve. Other libraries' manuals are not fetched.
nitpicky = True
nitpick_ignore_regex = [("py:.*", r"(?!mpsampler\.\w+$).*")]

html_theme = "furo"
html_title = "mpsampler"
html_show_copyright = False
