"""matrix's application list. Its routes and its gRPC service are Stoker's own."""
