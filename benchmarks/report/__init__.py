"""Turns the records of runs into a page of tables and a plot. It needs no device."""
