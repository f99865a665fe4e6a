# shellcheck shell=sh
# This file is bound over /etc/profile. The image's own would reset PATH, and a login shell, such as Jupyter's
# terminal, would lose the module's Python and the host's programs. It inherits its environment instead.
