"""Changing the release of a model that has clients, and undoing it when it is worse."""
