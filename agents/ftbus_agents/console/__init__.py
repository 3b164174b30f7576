"""The commands with which people look: `status`, `top`, `explain` and `doctor`."""
