"""The small process that owns one engine's whole tree.

It runs without site-packages, so these modules import only the standard library and each other.
"""
