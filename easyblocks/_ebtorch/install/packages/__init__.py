"""Install the packages of pip and conda in a layer."""
