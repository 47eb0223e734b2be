"""The devices, compilers and libraries that kernels run on, and every use of their private APIs."""
