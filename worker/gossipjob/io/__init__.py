"""Sockets, threads, files and metrics. Nothing here decides how to train."""
