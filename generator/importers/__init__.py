"""Convert existing easyconfigs and images into matrix entries."""
