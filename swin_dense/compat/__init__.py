"""Repairs to the libraries underneath, one function per fault."""
