"""The Lasso problem, its solvers and its implicit derivative."""
