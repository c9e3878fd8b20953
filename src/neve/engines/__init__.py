"""Plugins for serving engines. They use only neve's public names, and do nothing until a user selects neve."""
