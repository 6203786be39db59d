"""Users' Jinja templates. A template sees only data, and a value that is missing never leaves a hole."""

from warmbatch.formats.table.templates.template import Expression, Template

__all__ = ["Expression", "Template"]
