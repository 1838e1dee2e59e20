"""The parts of the public Python API that simulate sites. `fedmend` exports them."""
