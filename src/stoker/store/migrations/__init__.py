"""Alembic scripts. They only add, because older gateways outlive an upgrade."""
