"""What the daemon knows of tasks, metrics, recipes and providers: a row for each.

Rows name the worker's code and do not import it. docs/extending.md shows how to add one.
"""
