# shellcheck shell=bash
# $WITH_CONDA sources this file. The image's own command would put the image's Python first on PATH,
# which imports neither the layer nor the user's packages.
eval "$("${BASH_SOURCE[0]%/*}/activation")"
