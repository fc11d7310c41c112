"""What a network can be trained for: cross-entropy, LF-MMI or CTC.

To add an objective, write a subclass of `base.Objective` in a file here, and list it in `table.py`.
"""
