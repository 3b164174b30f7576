"""The commands with which people overrule automation."""
