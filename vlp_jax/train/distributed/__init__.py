"""Several devices and several hosts: the mesh, how processes are launched, and what they tell each other."""
