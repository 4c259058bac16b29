"""The release number of both packages. pyproject.toml reads it from here."""

__version__ = "0.2.3"
