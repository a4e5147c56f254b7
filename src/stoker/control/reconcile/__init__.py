"""The reconciler. `reconciler.py` lists its phases, and most files here are one of them."""
