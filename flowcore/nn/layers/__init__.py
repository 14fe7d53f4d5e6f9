"""One file for each kind of layer, with its functions and the modules around them.

A module reads its attributes in its own methods, by name: that is how a graph knows to watch them.
"""
