"""Compare a task's method with the library that saved the model, from raw items to answers.

An `ItemKind` (base.py) says how the method prepares texts, images or rows, which items are awkward,
and which `Library` to ask. A task's `ask` and `difference` read the answers. comparison.py joins
them.
"""
