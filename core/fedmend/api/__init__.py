"""The parts of the public Python API that need only the core. `fedmend` exports them."""
