"""The kernel for paged requests with few queries, which is bound by memory."""
