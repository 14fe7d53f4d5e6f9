"""The two small languages that ops are defined in: index maps say where, scalar formulas say what."""
