"""The demo: a scenario run over gRPC by a real coordinator and real agents."""
