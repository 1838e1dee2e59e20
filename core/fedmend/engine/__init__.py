"""The pure state machine of a study, and the execution of its tasks at a site."""
