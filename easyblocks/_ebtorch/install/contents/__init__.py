"""Write the files of a revision."""
