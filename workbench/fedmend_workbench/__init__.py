"""The `fedmend` command, the demo and the simulator."""
