"""Scale's llm-engine API. `routes` serves it, and `worker` does what outlasts a request."""
