"""The scheduler. The names in `__all__` are public: the client of the built-in back end."""
