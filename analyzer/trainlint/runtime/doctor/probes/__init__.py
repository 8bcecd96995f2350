"""What `doctor` runs in the training interpreter.

That interpreter may be Python 3.9 and has no trainlint, so this folder imports only itself, the standard library and
the training libraries. `start.py` is run by path.
"""
