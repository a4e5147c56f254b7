"""Other systems' routes and files, translated. Nothing here does any work of its own."""
