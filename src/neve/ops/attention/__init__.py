"""Dense, ragged (varlen), paged and latent attention. Each kernel has a folder, with its sources and its steps."""
