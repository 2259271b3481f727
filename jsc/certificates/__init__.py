"""Lower bounds on the distance to a label change, and on generalisation."""
