"""Stage 3: asking two releases the same things, and comparing what they say."""
