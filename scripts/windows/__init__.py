"""Runs the tests of Windows on Linux, with the real Windows builds of Python and of every library, under Wine."""
