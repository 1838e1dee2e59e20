"""The parts of the wire protocol that the protos do not define, shared by clients and server."""
