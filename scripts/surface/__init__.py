"""Holds the public surface to the record of the last release.

Each surface is a set of facts, one a line, worded so that a compatible change only adds lines. An
addition that would break a program, such as a required argument, changes a line that lists them all.
"""
