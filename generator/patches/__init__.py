"""Select a cell's patches, and test them against a source tree."""
