"""Version 1 of the interface. `make proto` generates the stubs from coordinator.proto."""
