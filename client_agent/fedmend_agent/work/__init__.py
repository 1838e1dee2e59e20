"""Task execution for each study, the policy checks on it, and the log of what is sent."""
