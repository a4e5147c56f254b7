"""The one inference path."""
