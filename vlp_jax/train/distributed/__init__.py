"""Several devices and several hosts: the mesh, how processes are launched, and what they tell each other.

Each process loads only its own devices' packs. The processes also divide evaluation, mining, ranking, generation and
SCST's rewards, and count each example once. All but process 0 print only errors and the network library's messages.
"""
