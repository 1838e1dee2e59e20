"""Enrolment, authentication, the message stream, and diagnosis of connection failures."""
