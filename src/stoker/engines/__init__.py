"""How to install, start and question an inference server, without importing it."""
