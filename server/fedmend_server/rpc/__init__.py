"""The coordinator's gRPC interface. Servicers only decode, call and encode."""
