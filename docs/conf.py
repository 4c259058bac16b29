"""Sphinx's settings. The source folder is the repository's root, so that the README is a page too."""

from pygments.lexers.special import TextLexer
from sphinx.highlighting import lexers

from hcapsnet_ext import __version__

project, release, author = "hcapsnet", __version__, "the hcapsnet authors"
root_doc = "docs/index"
include_patterns = ["*.md", "docs/**", "benchmarks/README.md"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
default_role = "code"  # Docstrings quote code with single backticks.
autodoc_inherit_docstrings = False
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"
myst_heading_anchors = 3
html_theme = "furo"
html_show_copyright = False
lexers["csv"] = TextLexer()  # Pygments has none for CSV.
