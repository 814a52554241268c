"""Reading and checking a folder of labelled images."""
