"""Collision detection and a constraint solver for kernels, and patches that make MJX match C MuJoCo.

MJX allocates constraint rows for every possible contact, so its kernel repeats the code for each. Here the
active contacts are packed into a list, and a kernel loops over it. MJX still computes the smooth dynamics,
joint limits and integration, and collides the geom types that have no collider here.
"""
