"""Decisions without I/O: state and a time go in, an answer comes out."""
