"""The execution of studies on the coordinator. Nothing here depends on gRPC."""
