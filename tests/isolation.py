"""A prefix for commands that would contact other hosts. It gives them a network of their own, with loopback alone."""

import os

_NAMESPACE = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
WITHOUT_A_NETWORK = [*_NAMESPACE, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
