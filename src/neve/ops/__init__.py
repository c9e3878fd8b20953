"""The operators, a folder for each family. Their public names are in `neve` itself."""
