"""Build the parameters of each kind of easyconfig, render them, and write the files."""
