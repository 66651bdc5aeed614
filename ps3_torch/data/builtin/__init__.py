"""The data sets that have a name on the command line."""
