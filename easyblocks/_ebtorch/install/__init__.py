"""The code that runs in `eb`: EasyBuild's steps, images, layers, module files and templates."""
