"""The state behind OpenAI's Responses API. Engines keep none, so any replica can take any turn."""
