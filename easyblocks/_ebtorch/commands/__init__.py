"""One module or package for each row of COMMANDS in model/command_table.py."""
