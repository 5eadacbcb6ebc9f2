"""The settings with which `make docs` builds the site."""

import feedline

project = "Feedline"
release = feedline.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = f"Feedline {release}"
html_show_copyright = False

myst_heading_anchors = 3
# Docstrings mark code with single backticks, as Markdown does.
default_role = "code"
add_module_names = False
toc_object_entries_show_parents = "hide"
autodoc_default_options = {"members": True}
autodoc_typehints = "none"
autodoc_mock_imports = ["accelerate", "jax", "keras", "lightning", "torch", "transformers"]
