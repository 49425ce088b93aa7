"""Execution of work: all uses of Ray, and the choice of device."""
