"""The coordinator: runs studies over gRPC and stores them in a SQL database."""
