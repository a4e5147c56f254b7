"""llm-on-ray's model files and its simple API."""
