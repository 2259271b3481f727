"""Searches for a label change: upper bounds on the distance to one."""
