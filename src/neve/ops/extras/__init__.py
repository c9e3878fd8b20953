"""Operators that only other libraries' interfaces need. They are not public."""
